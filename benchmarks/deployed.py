"""Convert a published ResNet-18 with the real tools, with and without a fault, and compare it with its ONNX file.

    python benchmarks/deployed.py --onnx2tf ENVIRONMENT/bin/onnx2tf --faults 10 --seed 1

onnx2tf needs Python 3.12 and an environment of its own. Each fault goes into a random node before the conversion, and
moves a logit by over 1% of the largest. It is *found* if the first finding names that node among at most four.
A floor is a process that loads both files and runs each once.
The exit code is 1 if a clean copy raises an alarm, a fault passes, or more faults are missed than is known.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from fractions import Fraction
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
from harness import (
    CannotGoOnError,
    command,
    compare_command,
    difference,
    expect,
    expect_all,
    is_located,
    mark,
    outputs_of,
    parser_for,
    run,
)
from published import CALIBRATION_PHOTOS, COMPARED_PHOTOS, crops, resnet18, save_samples

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from planting import FLOAT_KINDS, plant, set_attribute

# As docs/benchmarks.md records: in an OpenVINO file, a removed Relu is named in a region of six nodes.
KNOWN_MISSES = {"litert": 0, "ncnn": 0, "openvino": Fraction(1, 10)}
DRAWS_FOR_EACH_FAULT = 10  # some faulty models do not convert, and a tool that converts none must not loop forever
FLOOR = """
import sys, numpy, onnxruntime
image = numpy.load("inputs.npz")["image"]
onnxruntime.InferenceSession("reference.onnx").run(None, {"image": image})
"""
RUN = {
    "litert": """
from ai_edge_litert.interpreter import Interpreter
Interpreter(sys.argv[1]).get_signature_runner()(image=image.transpose(0, 2, 3, 1))
""",
    "ncnn": """
import ncnn
net = ncnn.Net()
net.load_param(sys.argv[1]), net.load_model(sys.argv[1].replace(".param", ".bin"))
with net.create_extractor() as extractor:
    extractor.input("in0", ncnn.Mat(image[0]).clone()), extractor.extract("out0")
""",
    "openvino": """
import openvino
openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(image)
""",
}
QUANTIZE = """
import sys, pathlib, numpy
from ai_edge_quantizer import quantizer, recipe
tool = quantizer.Quantizer(sys.argv[1], getattr(recipe, sys.argv[2])())
samples = [{"image": image[None]} for image in numpy.load("calibration.npy")]
ranges = tool.calibrate({"serving_default": samples}) if tool.need_calibration else None
pathlib.Path("int8.tflite").write_bytes(tool.quantize(ranges).quantized_model)
"""
QUANTIZED = [*((each, "static_wi8_ai8") for each in ("imagenet", "unit", "raw")), ("imagenet", "dynamic_wi8_afp32")]


class Bench:
    def __init__(self, folder, onnx2tf):
        self.folder, self.onnx2tf = folder, Path(onnx2tf)
        model = onnx.load(resnet18())
        for value in (*model.graph.input, *model.graph.output):  # onnx2tf quantizes only a fixed batch
            value.type.tensor_type.shape.dim[0].dim_value = 1
        onnx.save(model, folder / "reference.onnx")
        self.inputs = next(crops(COMPARED_PHOTOS, "imagenet"))
        np.savez(folder / "inputs.npz", **self.inputs)
        self.expected = outputs_of(folder / "reference.onnx", self.inputs)

    def convert(self, model, format):
        """Each tool at its defaults, which for pnnx and OpenVINO store the weights in float16."""
        shutil.rmtree(work := self.folder / "converted", ignore_errors=True)
        work.mkdir()
        onnx.save(model, work / "m.onnx")
        tool, made = {
            "litert": ([self.onnx2tf, "-i", "m.onnx", "-o", "."], "m_float32.tflite"),
            "ncnn": ([files("pnnx") / "pnnx", "m.onnx", "inputshape=[1,3,224,224]"], "m.ncnn.param"),
            "openvino": ([Path(sys.executable).with_name("ovc"), "m.onnx"], "m.xml"),
        }[format]
        environment = os.environ | {
            "PATH": f"{self.onnx2tf.parent}:{os.environ['PATH']}",
            "PYTHONPATH": "",
            "CI": "true",
        }
        subprocess.run(tool, cwd=work, env=environment, capture_output=True, timeout=300, check=False)
        return work / made

    def compare(self, path, inputs="inputs.npz"):
        return compare_command(self.folder, "reference.onnx", path, "--inputs", inputs)

    def floor(self, path, format):
        return min(command(self.folder, "python", "-c", FLOOR + RUN[format], path).seconds for _ in range(3))

    def faulty(self, rng):
        """Give a model with one large fault, the name of its node, and what was done."""
        while True:
            model = onnx.load(self.folder / "reference.onnx")
            if planted := plant(model, str(rng.choice(list(FLOAT_KINDS))), rng):
                try:
                    moved = difference(self.expected, outputs_of(model.SerializeToString(), self.inputs))
                except Exception:
                    continue
                if 0.01 < moved < np.inf:
                    return model, model.graph.node[planted[0]].name, planted[1]

    def quantize(self, python, calibration, recipe):
        """Write an int8 LiteRT file, and 40 crops of other photographs than it was calibrated on."""
        samples = [each["image"][0].transpose(1, 2, 0) for each in crops(CALIBRATION_PHOTOS, calibration)]
        np.save(self.folder / "calibration.npy", np.stack(samples))
        save_samples(crops(COMPARED_PHOTOS, "imagenet"), self.folder / "crops")
        # The quantizer fails on the operator that pads a MaxPool on all sides, so here it pads only after.
        model = onnx.load(self.folder / "reference.onnx")
        set_attribute(next(node for node in model.graph.node if node.op_type == "MaxPool"), "pads", [0, 0, 1, 1])
        onnx.save(model, self.folder / "reference.onnx")
        made = self.convert(model, "litert")
        subprocess.run([python, "-c", QUANTIZE, made, recipe], cwd=self.folder, capture_output=True, check=True)

    def quantized(self, python, calibration, recipe):
        self.quantize(python, calibration, recipe)
        cost, report = self.compare("int8.tflite", "crops")
        causes = [each["cause"] for each in report["findings"]]
        told = f"{recipe}, calibrated on {calibration}: {report['verdict']} {causes}"
        expect(cost.exit_code == 0 if calibration == "imagenet" else "calibration" in causes, told)
        print(f"{told} {report['quality']['metrics']}, {cost.seconds:.0f} s")


def measure(bench, format, faults, seed):
    clean = bench.convert(onnx.load(bench.folder / "reference.onnx"), format)
    if not clean.exists():
        raise CannotGoOnError(f"the clean model does not convert to {format}")
    floor, (cost, report) = bench.floor(clean, format), bench.compare(clean)
    print(f"{format}, clean: {report['verdict']} in {cost.seconds / floor:.1f} floors of {floor:.2f} s", flush=True)
    expect(cost.exit_code == 0, f"the clean {format} file is {report['verdict']}")
    rows = []
    for number in range(DRAWS_FOR_EACH_FAULT * faults):
        if len(rows) == faults:
            break
        model, node, told = bench.faulty(np.random.default_rng([seed, list(RUN).index(format), number]))
        if not (path := bench.convert(model, format)).exists():
            print(f"  {told} at {node} does not convert")
            continue
        cost, report = bench.compare(path)
        expect(cost.exit_code != 0, f"a fault passes in {format}: {told} at {node}")
        first = (report["findings"] or [{"reference_nodes": [], "cause": report["verdict"]}])[0]
        is_found, floors = is_located([node], first["reference_nodes"]), cost.seconds / floor
        rows.append((is_found, floors, bool(first.get("candidate_nodes"))))
        outcome = f"{first['cause']} {first['reference_nodes']}, of {len(report['findings'])} findings"
        print(f"  {mark(is_found)} {told} at {node}: {outcome}, {floors:.1f} floors", flush=True)
    expect(len(rows) == faults, f"only {len(rows)} of {faults} faulty models convert to {format}")
    if rows:
        found, floors, named = zip(*rows, strict=True)
        costs = f"{min(floors):.1f} to {max(floors):.1f} floors"
        print(f"{format}: {sum(found)}/{len(rows)} found, {sum(named)} with an operator, in {costs}")
        expect_all(found, f"faults in {format} are missed", KNOWN_MISSES[format])


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--onnx2tf", default=shutil.which("onnx2tf") or "onnx2tf")
    parser.add_argument("--formats", nargs="*", choices=RUN, default=list(RUN))
    parser.add_argument("--faults", type=int, default=3, help="for each format")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--quantizer", metavar="PYTHON", help="one that has ai-edge-quantizer, to compare int8 files too"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the files, in place of a temporary one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(options.keep or Path(name), options.onnx2tf)
        for format in options.formats:
            measure(bench, format, options.faults, options.seed)
        for calibration, recipe in QUANTIZED if options.quantizer else ():
            bench.quantized(options.quantizer, calibration, recipe)


if __name__ == "__main__":
    run(main)

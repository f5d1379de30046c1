import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import psutil
import pytest
from onnx import numpy_helper

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/cases"


def model(text, opset=17, functions="", **weights):
    """A model from ONNX's text form. Each node is named after its first output."""
    imports = f'"" : {opset}, "local" : 1, "com.microsoft" : 1, "ai.onnx.ml" : 3'
    parsed = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text} {functions}")
    for name, value in weights.items():
        array = np.asarray(value)
        if array.dtype.kind == "i" and not hasattr(value, "dtype"):  # numpy 1 takes int32 on Windows
            array = array.astype(np.int64)
        is_double = array.dtype == np.float64
        parsed.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32) if is_double else array, name))
    for owner in (parsed.graph, *parsed.functions):
        name_nodes(owner)
    return parsed


def name_nodes(graph):
    for node in graph.node:
        node.name = node.output[0]
        for attribute in node.attribute:
            name_nodes(attribute.g)


def chain(body, shape="4,8", opset=17, **weights):
    """A model from `x` to `y`, both float and of one shape."""
    return model(f"(float[{shape}] x) => (float[{shape}] y) {{ {body} }}", opset, **weights)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def saved(proto, name):
    onnx.save(proto, name)
    return name


def to_float16(proto):
    import onnx_ir
    from onnxruntime.transformers.float16 import convert_float_to_float16

    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    converted = onnx_ir.from_proto(convert_float_to_float16(copy, keep_io_types=True))
    converted.graph.sort()
    return onnx_ir.to_proto(converted)


def only_finding(result, cause, verdict="different"):
    assert result.verdict == verdict, result
    assert [finding.cause for finding in result.findings] == [cause], result
    return result.findings[0]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return " ".join(self.out.split())


def run(*arguments, **options):
    done = subprocess.run(
        [sys.executable, "-m", "onnxparity", *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert "Traceback" not in done.stderr, done.stderr
    return Outcome(done.returncode, done.stdout, done.stderr)


def report_of(command, *arguments):
    outcome = run(command, "--json", "report.json", *arguments)
    assert outcome.code != 2, outcome.err
    return outcome.code, json.loads(Path("report.json").read_bytes())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def blocks(page):
    """The language and text of each code block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def repro(folder="repro"):
    """Runs the script where this package cannot be imported."""
    assert Path(folder, "repro.py").exists()
    program = "import runpy, sys; sys.modules['onnxparity'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    return subprocess.run([sys.executable, "-c", program, f"{folder}/repro.py"], capture_output=True).returncode


def case(name):
    """Copies a case here, and gives what is known of it."""
    (path,) = CASES.glob(f"*/{name}")
    shutil.copytree(path, ".", dirs_exist_ok=True)
    return json.loads((path / "case.json").read_text())


def python_with(folder, *requirements):
    """Makes an environment with only these packages, and gives its Python."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = ["install", "-q", "--no-deps", "--no-compile", *requirements]
    subprocess.run([sys.executable, "-m", "pip", "--python", folder / "bin/python", *install], check=True)
    return folder / "bin/python"


def plain_run(path, inputs):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, dict(inputs))


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node if node.op_type != "Constant"]


def quantized(proto, *samples, **options):
    """Static int8 in QDQ form. Unsigned, since signed weights saturate on CPUs without VNNI."""
    import rewrites
    from onnxruntime.quantization import QuantType

    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    return rewrites.static_int8(proto, [{"x": each} for each in samples], **types | options)


@contextmanager
def trial_of(reference, candidate, inputs, given=True):
    """Two sides on one input, for tests of the parts that a comparison is made of."""
    from onnxparity.inputs.samples import Request, pair_up
    from onnxparity.options import Options
    from onnxparity.sides.opening import open_sides
    from onnxparity.sides.workspace import Workspace

    with Workspace() as workspace:
        samples = pair_up(*open_sides(workspace, reference, candidate), Request.of(inputs, Options()))
        yield samples.pair.run(samples.bound(inputs), given=given)


def swept(reference, candidate, samples, *options):
    """The JSON report of a sweep in this process, and its rows."""
    from onnxparity.cli.commands import app

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data").mkdir()
        for index, sample in enumerate(samples):
            np.savez(folder / "data" / f"{index}.npz", **sample)
        sides = [saved(proto, folder / f"{index}.onnx") for index, proto in enumerate((reference, candidate))]
        files = ["--inputs", folder / "data", "--json", folder / "report.json", "--jsonl", folder / "rows.jsonl"]
        code = app(["sweep", *map(str, [*sides, *files, *options])], standalone_mode=False)
        rows = list(map(json.loads, (folder / "rows.jsonl").read_text().splitlines()))
        return json.loads((folder / "report.json").read_text()) | {"exit": code}, rows


def answered(expected, actual, sample=None):
    """A trial of two sides that only repeat these outputs, for tests of what is measured on outputs."""
    from onnxparity.sides.side import Side
    from onnxparity.sides.trial import Pair, unchanged

    def repeating(outputs):
        class Repeating(Side):
            def run(self, feeds):
                return outputs

        return Repeating(name="a recording", inputs={}, outputs={}, recording=SimpleNamespace(inputs={}))

    return Pair(repeating(expected), repeating(actual), {}, unchanged(expected)).run(sample or {})


def needs(is_there, reason):
    """Skip a test whose program is missing, but never in CI."""
    if not is_there and "ONNXPARITY_TEST_NO_SKIPS" not in os.environ:
        pytest.skip(reason)


def quality_of(*samples, padding=None, **options):
    """Each sample is the reference's outputs, the candidate's, and perhaps the inputs."""
    from onnxparity.evidence.metrics.measuring import measure
    from onnxparity.evidence.metrics.scorecard import Scorecard
    from onnxparity.evidence.metrics.tasks import Scoring
    from onnxparity.options import Options

    scoring = Scoring.of(Options(**options))
    scorecard = Scorecard(scoring)
    for sample in samples:
        vars(trial := answered(*sample))["padding"] = padding
        scorecard.add(measure(trial, scoring))
    return scorecard.quality()

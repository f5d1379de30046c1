"""Compare published models with their int8 copies, well and badly calibrated, on real inputs.

    python benchmarks/quantized.py

The error over the spread (a root mean square over the reference's standard deviation, padding left out) and the share
of inputs that keep their top class come from plain ONNX Runtime. A floor is a process that loads both models and runs
them on all the samples. A copy that fails is then repaired on the calibration photographs, and measured on the others.
The exit code is 1 if a verdict or a cause is wrong.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
from measuring import command
from published import CACHE, MODELS

import onnxparity

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rewrites import static_int8

SENTENCES = [
    "Rain.",
    "The train to the coast leaves at nine and is usually late in the winter months.",
    "A cat sleeps.",
    "Please send the invoice again.",
]
# These ship inside scikit-image. The two lists share no photograph.
CALIBRATION_PHOTOS = ["astronaut.png", "ihc.png", "rocket.jpg", "brick.png", "camera.png"]
COMPARED_PHOTOS = ["chelsea.png", "coffee.png", "motorcycle_left.png", "coins.png", "grass.png"]
FLOOR = """
import sys, pathlib, numpy, onnxruntime
for session in map(onnxruntime.InferenceSession, sys.argv[1:3]):
    for path in pathlib.Path(sys.argv[3]).iterdir():
        session.run(None, dict(numpy.load(path)))
"""
CROPS_OF_EACH, SIZE = 8, 224
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).reshape(2, 3, 1, 1)
PREPROCESSING = {
    "imagenet": lambda pixels: (pixels / 255 - MEAN) / DEVIATION,
    "unit": lambda pixels: pixels / 255,
    "raw": lambda pixels: pixels,
}


def cached(name, write):
    """The path of a file or folder in the cache, which `write` makes the first time."""
    path = CACHE / name
    if not path.exists():
        unfinished = path.with_name(f"partial.{name}")
        write(unfinished)
        unfinished.rename(path)
    return path


def save_samples(samples, folder):
    folder.mkdir(exist_ok=True)
    for index, sample in enumerate(samples):
        np.savez(folder / f"{index:02}.npz", **sample)


def minilm():
    from huggingface_hub import hf_hub_download

    published = MODELS["minilm"]

    def download(path):
        shutil.copyfile(hf_hub_download(published.repo, "onnx/model_quantized.onnx"), path)

    def tokenize(folder):
        from transformers import AutoTokenizer

        batch = AutoTokenizer.from_pretrained(published.repo)(SENTENCES, padding=True, return_tensors="np")
        save_samples([batch], folder)

    return published.path(), cached("minilm.int8.onnx", download), cached("minilm.sentences", tokenize)


def crops(photos, preprocessing):
    """Random squares of at least half of each photograph's shorter side."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for photo in photos:
        image = Image.open(files("skimage.data") / photo).convert("RGB")
        for _ in range(CROPS_OF_EACH):
            side = int(min(image.size) * rng.uniform(0.5, 1))
            left, top = (int(rng.integers(length - side + 1)) for length in image.size)
            crop = image.crop((left, top, left + side, top + side)).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
            yield {"image": PREPROCESSING[preprocessing](np.asarray(crop, np.float32).transpose(2, 0, 1)[None])}


def export_resnet18(path):
    import timm
    import torch

    module, example = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.zeros(1, 3, SIZE, SIZE)
    names = {"input_names": ["image"], "output_names": ["logits"]}
    axes = {"image": {0: "batch"}, "logits": {0: "batch"}}
    torch.onnx.export(module, (example,), path, dynamo=False, opset_version=17, dynamic_axes=axes, **names)


def resnet18(calibration):
    reference = cached("resnet18.onnx", export_resnet18)

    def quantize(path):
        from onnxruntime.quantization import QuantType

        # Unsigned weights, since signed ones overflow in the kernels for x86 without VNNI.
        types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
        samples = crops(CALIBRATION_PHOTOS, calibration)
        onnx.save(static_int8(onnx.load(reference), samples, per_channel=True, **types), path)

    inputs = cached("resnet18.crops", partial(save_samples, crops(COMPARED_PHOTOS, "imagenet")))
    return reference, cached(f"resnet18.int8-{calibration}.onnx", quantize), inputs


# For each pair, what makes its reference, candidate and inputs, and whether it should pass.
PAIRS = {
    "minilm": (minilm, True),
    "resnet18": (partial(resnet18, "imagenet"), True),
    "resnet18-unit": (partial(resnet18, "unit"), False),
    "resnet18-raw": (partial(resnet18, "raw"), False),
}


def rows_of(model, samples):
    """The first output: a row for each image, or for each token that is no padding."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    outputs = [(session.run(None, sample)[0], sample.get("attention_mask")) for sample in samples]
    return np.concatenate([output if mask is None else output[mask == 1] for output, mask in outputs])


def measure(reference, candidate, inputs):
    samples = [dict(np.load(path)) for path in sorted(inputs.iterdir())]
    expected, actual = rows_of(reference, samples), rows_of(candidate, samples)
    error = np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()
    kept = np.mean(expected.argmax(-1) == actual.argmax(-1))
    return f"{error:.2f} | {f'{kept:.0%}' if 'image' in samples[0] else ''}"


def diagnosed(reference, candidate, inputs, folder):
    """The verdict, the causes, and the time of the whole command in seconds and in floors."""
    floor = command(folder, "python", "-c", FLOOR, reference, candidate, inputs)
    cost = command(folder, "onnxparity", "compare", reference, candidate, "--inputs", inputs, "--json", "report.json")
    report = json.loads((folder / "report.json").read_text())
    time = f"{cost.seconds:.1f} s, {cost.seconds / floor.seconds:.1f} floors"
    return report["verdict"], [finding["cause"] for finding in report["findings"]], time


def repaired(reference, candidate, unseen, folder):
    fitting = cached("resnet18.calibration", partial(save_samples, crops(CALIBRATION_PHOTOS, "imagenet")))
    result = onnxparity.compare(reference, candidate, fitting, fix=(fixed := folder / "fixed.onnx"))
    if not result.fix.path:
        return f" | | | | {result.fix.summary}"
    growth = fixed.stat().st_size / candidate.stat().st_size
    return f"{measure(reference, fixed, unseen)} | | | {growth:.3f} times the size"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    print("| pair | error over spread | top-1 kept | verdict | causes | cost |\n|---|---|---|---|---|---|")
    wrong = []
    for name in parser.parse_args().pairs:
        make, should_pass = PAIRS[name]
        paths = make()
        with tempfile.TemporaryDirectory() as folder:
            verdict, causes, time = diagnosed(*paths, Path(folder))
            print(f"| {name} | {measure(*paths)} | {verdict} | {' '.join(causes)} | {time} |", flush=True)
            if (verdict, causes) != (("equivalent", []) if should_pass else ("different", ["calibration"])):
                wrong.append(f"{name}: {verdict}: {causes}")
            if not should_pass:
                print(f"| {name}, after --fix | {repaired(*paths, Path(folder))} |", flush=True)
    sys.exit("\n".join(wrong) or None)


if __name__ == "__main__":
    main()

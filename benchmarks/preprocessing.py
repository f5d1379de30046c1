"""Seeded slips in preparing a photograph for a published ResNet-18, and differences that are no such slip.

    python benchmarks/preprocessing.py --slips 30 --others 10 --seed 7

The wanted answer comes from PyTorch and torchvision's transforms. The file gets the same photograph with one to three
slips. They are *named* if, within 60 s, the cause is `preprocessing`, its fix is verified, and its summary has a word
for each. The exit code is 1 if a difference gets no finding, more slips are missed than is known, or another
difference is called `preprocessing`.
"""

import tempfile
import time
import warnings
from fractions import Fraction
from importlib.resources import files
from pathlib import Path

import numpy as np
import timm
import torch
from harness import CannotGoOnError, expect_all, mark, parser_for, run
from PIL import Image
from published import SCALES
from torchvision.transforms import InterpolationMode, functional

import onnxparity

# As docs/benchmarks.md records: a reshape in place of a transpose is not always told.
KNOWN_MISSES = Fraction(2, 30)
MOST_SECONDS = 60  # about twice the longest that is recorded on a busy machine
PHOTOS = [Path(str(files("skimage") / "data" / name)) for name in ("chelsea.png", "coffee.png", "rocket.jpg")]
# For each choice, the right one comes first. Each slip has what the summary must then say.
SLIPS = {
    "geometry": {"crop 235": None, "stretch": "stretch", "crop 256": "256", "crop 224": "224"},
    "resampling": {"bicubic": None, "bilinear": "bilinear", "nearest": "nearest"},
    "order": {"rgb": None, "bgr": "BGR"},
    "scale": {
        "imagenet": None,
        "unit": "has 0..1)",
        "raw": "has 0..255)",
        "signed": "-1..1",
        "undivided": "on 0..255",
        "mean only": "less ImageNet's mean",
    },
    "layout": {"transposed": None, "reshaped": "reshape", "swapped": "swapped"},
    "output": {"logits": None, "probabilities": "softmax"},
}
RIGHT = {choice: next(iter(options)) for choice, options in SLIPS.items()}


def prepared(picture, geometry, resampling, order, scale, layout, output):
    size = [224, 224] if geometry == "stretch" else int(geometry.split()[1])
    picture = functional.center_crop(functional.resize(picture, size, InterpolationMode(resampling)), 224)
    values = SCALES[scale](np.float32(picture)[..., :: -1 if order == "bgr" else 1])
    turned = values.transpose(2, 1, 0) if layout == "swapped" else values.transpose(2, 0, 1)
    return np.ascontiguousarray(values.reshape(3, 224, 224) if layout == "reshaped" else turned)[None]


def answer(module, photo, output):
    with torch.no_grad():
        logits = module(torch.from_numpy(prepared(Image.open(photo).convert("RGB"), **RIGHT)))
    return (logits if output == "logits" else logits.softmax(-1)).numpy()


def slipped(rng, fewest):
    choices = map(str, rng.choice(list(SLIPS), rng.integers(fewest, 4), replace=False))
    return {choice: str(rng.choice(list(SLIPS[choice])[1:])) for choice in choices}


def compared(folder, wanted, photo, slips):
    """The first finding, and the seconds that it took."""
    np.savez(folder / "wanted.npz", logits=wanted)
    start, sides = time.perf_counter(), (folder / "wanted.npz", folder / "model.onnx")
    result = onnxparity.compare(*sides, photo, preprocess=lambda picture: prepared(picture, **RIGHT | slips))
    if not result.findings:
        raise CannotGoOnError(
            f"a difference on {photo.name}, with the slips {slips}, is {result.verdict} with no finding"
        )
    return result.findings[0], time.perf_counter() - start


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--slips", type=int, default=6)
    parser.add_argument("--others", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, module = np.random.default_rng(options.seed), timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    named, claimed, seconds = [], [], {"slips": [0], "others": [0]}
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder, names = Path(name), {"input_names": ["image"], "output_names": ["logits"]}
        torch.onnx.export(module, (torch.zeros(1, 3, 224, 224),), folder / "model.onnx", dynamo=False, **names)
        for _ in range(options.slips):
            photo, slips = PHOTOS[rng.integers(len(PHOTOS))], slipped(rng, 1)
            finding, took = compared(folder, answer(module, photo, (RIGHT | slips)["output"]), photo, slips)
            is_told = all(SLIPS[choice][slip] in finding.summary for choice, slip in slips.items())
            is_named = finding.cause == "preprocessing" and finding.fix.verified and is_told and took <= MOST_SECONDS
            named.append(is_named)
            seconds["slips"].append(took)
            print(mark(is_named), f"{took:.0f} s", slips, finding.summary, flush=True)
        for index in range(options.others):
            (photo, other), slips = rng.choice(PHOTOS, 2, replace=False), slipped(rng, 0)
            weight = rng.choice([each for each in module.modules() if isinstance(each, torch.nn.Conv2d)]).weight
            before = weight.detach().clone()
            if index % 2:  # from a tenth of the weights' deviation down to a hundredth
                noise = torch.from_numpy(rng.standard_normal(before.shape, np.float32))
                weight.data += 10 ** rng.uniform(-2, -1) * before.std() * noise
            wanted = answer(module, photo if index % 2 else other, (RIGHT | slips)["output"])
            weight.data = before
            finding, took = compared(folder, wanted, photo, slips)
            claimed.append(finding.cause == "preprocessing")
            seconds["others"].append(took)
            kind = "other weights" if index % 2 else "another picture"
            print(finding.cause, f"{took:.0f} s", kind, slips, finding.summary, flush=True)
    print(f"named: {sum(named)} of {options.slips}, in {max(seconds['slips']):.0f} s at most")
    print(f"wrongly claimed: {sum(claimed)} of {options.others}, in {max(seconds['others']):.0f} s at most")
    expect_all(named, "cases with slips are missed", KNOWN_MISSES)
    expect_all((not each for each in claimed), "other differences are called `preprocessing`")


if __name__ == "__main__":
    run(main)

"""`rank` on five copies of a published model, beside a plain script and beside a `compare` of each copy.

    python benchmarks/rank.py
    python benchmarks/rank.py --parts resnet18

minilm    all-MiniLM-L6-v2 on sentences: its published int8 file, and four copies that are made here.
resnet18  ResNet-18 on photographs: float16, int8 per tensor and per channel, and two optimized copies.

The plain script runs each file in ONNX Runtime, and computes the task's metric and the time with numpy. The exit code
is 1 if a verdict is not `compare`'s, or if a metric or a size is not the script's. Times are only printed.
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import published
from harness import VERDICT_CODES, command, compare_command, expect, parser_for, run
from published import CALIBRATION_PHOTOS, COMPARED_PHOTOS, MODELS, cached, crops, save_samples, tokenized, twin
from rewrites import REWRITES, static_int8
from speed import SENTENCES

COPIES = ("float16", "slimmed", "fused", "slimmed_float16")
TIMED_SAMPLES = 8  # as `rank` takes


def cosine(ours, theirs):
    return np.mean((ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1))


def top1(ours, theirs):
    return np.mean(ours.argmax(-1) == theirs.argmax(-1))


def minilm():
    samples = (tokenized([sentence]) for sentence in SENTENCES)
    inputs = cached("minilm.one by one", lambda folder: save_samples(samples, folder))
    model = MODELS["minilm"]
    return model.path(), [published.minilm_int8(), *(twin(model, each) for each in COPIES)], inputs, cosine


def resnet18():
    from onnxruntime.quantization import QuantType

    def copy(name, rewrite):
        return cached(f"resnet18.{name}.onnx", lambda path: onnx.save(rewrite(onnx.load(published.resnet18())), path))

    def per_tensor(model):
        types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
        return static_int8(model, crops(CALIBRATION_PHOTOS, "imagenet"), **types)

    int8 = [copy("int8-per-tensor", per_tensor), published.resnet18_int8("imagenet")]
    inputs = published.saved_crops("resnet18.compared", COMPARED_PHOTOS)
    return published.resnet18(), [*int8, *(copy(each, REWRITES[each]) for each in COPIES[:3])], inputs, top1


def plain_script(path, samples):
    """Give the rows of a file's first output, and its median time for one sample."""
    import onnxruntime

    session, rows, seconds = onnxruntime.InferenceSession(path), [], []
    for sample in samples:
        output = session.run(None, sample)[0]
        rows.append(output.reshape(-1, output.shape[-1]).astype(np.float64))
    for _ in range(10):
        start = time.perf_counter()
        for sample in samples[:TIMED_SAMPLES]:
            session.run(None, sample)
        seconds.append((time.perf_counter() - start) / TIMED_SAMPLES)
    return np.concatenate(rows), np.median(seconds)


def contest(folder, reference, candidates, inputs, metric):
    arguments = (reference, *candidates, "--inputs", inputs, "--json", "ranking.json")
    ranking = command(folder, "onnxparity", "rank", *arguments, exits=VERDICT_CODES)
    rows = json.loads((folder / "ranking.json").read_text())["candidates"]
    samples = [dict(np.load(path)) for path in sorted(inputs.iterdir())]
    (expected, _), comparing = plain_script(reference, samples), []
    for path, row in zip(candidates, rows, strict=True):
        cost, report = compare_command(folder, reference, path, "--inputs", inputs)
        comparing.append(cost.seconds)
        actual, seconds = plain_script(path, samples)
        ours, plain = row["quality"]["metrics"][metric.__name__], metric(expected, actual)
        print(
            f"{path.name}: {row['verdict']}; {metric.__name__} {ours:.5f} ({plain:.5f} by the script); "
            f"{1000 * row['seconds']:.2f} ms ({1000 * seconds:.2f})"
        )
        expect(row["verdict"] == report["verdict"], f"{path.name} is {report['verdict']} for compare")
        expect(abs(ours - plain) < 1e-5, f"{metric.__name__} of {path.name} is not the script's")
        expect(row["bytes"] == path.stat().st_size, f"the size of {path.name} is not its file's")
    ratio = ranking.seconds / np.mean(comparing)
    print(f"rank takes {ranking.seconds:.1f} s, which is as long as {ratio:.1f} comparisons", flush=True)


def main():
    parts = {part.__name__: part for part in (minilm, resnet18)}
    for part in parser_for(__doc__, parts, list(parts)).parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            contest(Path(folder), *parts[part]())


if __name__ == "__main__":
    run(main)

"""Published models on devices: healthy copies must pass, and planted faults must be the first finding.

    eval "$(.ci/devices DIR)"
    python benchmarks/devices.py
    python benchmarks/devices.py --parts arm arm-int8 --faults 20
    python benchmarks/devices.py --parts host --host NAME --python PATH

webgpu    MiniLM in float16, on a software GPU. A fault counts if, on the CPU, it moves the output by over 5% of its
          largest value. It is *found* if the first finding names the planted node, among at most four.
arm       The same under qemu, where each comparison takes a minute or so.
arm-int8  ResNet-18 in int8 under qemu. A fault changes one stored weight, and counts if it doubles its node's error.
host      A healthy and a faulty MiniLM through `ssh`, beside the same commands without it.

The exit code is 1 if a healthy copy fails, over a tenth of the faults are missed, or `host=` differs or is too slow.
"""

import json
import sys
import tempfile
import time
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import onnx
import published
from harness import (
    compare_command,
    difference,
    expect,
    expect_all,
    in_turn,
    is_located,
    mark,
    outputs_of,
    parser_for,
    run,
    share,
)
from published import COMPARED_PHOTOS, MODELS, SENTENCES, crops, tokenized, twin
from quantized import PRODUCTS, exposed, own_error

import onnxparity

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from planting import KINDS, STORED_KINDS, plant, plant_in_store, stored_for

WEBGPU, ARM = "ort:provider=webgpu", "ort:python=arm-python"
KNOWN_MISSES = 0.1
LEAST_EFFECT = 0.05
PATIENCE = {"timeout": 600, "diagnosis_time": 1200}  # for emulators


def float16_faults(sample, path, seed):
    """Write one faulty copy of MiniLM after another, and yield the node and a description of each."""
    expected = outputs_of(MODELS["minilm"].path(), sample)
    for number in count():
        model, rng = onnx.load(twin(MODELS["minilm"], "float16")), np.random.default_rng([seed, number])
        if planted := plant(model, list(KINDS)[number % len(KINDS)], rng):
            onnx.save(model, path)
            try:
                onnx.checker.check_model(path, full_check=True)
                moved = difference(expected, outputs_of(path, sample))
            except Exception:  # a fault that stops the model from running is too easy
                continue
            if moved > LEAST_EFFECT:
                yield model.graph.node[planted[0]].name, planted[1]


def int8_faults(sample, path, seed):
    reference, healthy = onnx.load(published.resnet18()), onnx.load(published.resnet18_int8("imagenet"))
    nodes = [
        node for node in reference.graph.node if node.op_type in PRODUCTS and stored_for(healthy, node.input[1])[0]
    ]
    names = {name: None for node in nodes for name in (node.input[0], node.output[0]) if name not in sample}
    values, rng = sample | exposed(reference, list(names), sample), np.random.default_rng(seed)
    while True:
        node, faulty = nodes[rng.integers(len(nodes))], onnx.ModelProto.FromString(healthy.SerializeToString())
        fault = plant_in_store(faulty, node.input[1], str(rng.choice(list(STORED_KINDS))), rng, rng.integers(3), False)
        if fault and own_error(reference, node, faulty, values) >= 2 * own_error(reference, node, healthy, values):
            onnx.save(faulty, path)
            yield node.name, fault


def compared(reference, side, inputs, **options):
    start = time.perf_counter()
    result = onnxparity.compare(reference, side, inputs, **PATIENCE, **options)
    findings = [(each.cause, each.candidate_nodes[:6]) for each in result.findings[:3]]
    errors = [gap.error_to_spread for gap in result.outputs]
    return result, {
        "verdict": result.verdict,
        "findings": findings,
        "errors": errors,
        "seconds": round(time.perf_counter() - start, 1),
    }


def on_device(device, reference, healthy, samples, faults, options, folder):
    if not options.no_healthy:
        result, row = compared(reference, f"{healthy}@{device}", samples, budget=options.budget)
        print(mark(result.ok), "healthy", json.dumps(row), flush=True)
        expect(result.ok, f"the healthy copy is {result.verdict} on {device}: {result.summary}")
    rows, path = [], folder / "faulty.onnx"
    for node, fault in islice(faults(samples[0], path, options.seed), options.faults):
        result, row = compared(reference, f"{path}@{device}", samples[0], search="none")
        named = [(each.candidate_nodes, each.reference_nodes) for each in result.findings[:1]]
        rows.append(
            row
            | {"node": node, "fault": fault, "right": any(is_located([node], each) for pair in named for each in pair)}
        )
        print(mark(rows[-1]["right"]), json.dumps(rows[-1]), flush=True)
    print(f"{device}: {share(rows)} faults are the first finding")
    expect_all((row["right"] for row in rows), f"faults are missed on {device}", KNOWN_MISSES)


def minilm(device, options, folder):
    samples = [tokenized([sentence]) for sentence in SENTENCES[: options.samples]]
    on_device(
        device, MODELS["minilm"].path(), twin(MODELS["minilm"], "float16"), samples, float16_faults, options, folder
    )


def resnet18(options, folder):
    samples = list(crops(COMPARED_PHOTOS, "imagenet"))[::4][: options.samples]
    on_device(ARM, published.resnet18(), published.resnet18_int8("imagenet"), samples, int8_faults, options, folder)


def host(options, folder):
    reference, inputs = MODELS["minilm"].path(), published.saved_sentences("minilm.sentences", SENTENCES)
    next(float16_faults(tokenized(SENTENCES), faulty := folder / "faulty.onnx", options.seed))

    def command(side):
        cost, report = compare_command(folder, reference, side, "--inputs", inputs)
        answers.add(answer := (report["verdict"], *(each["key"] for each in report["findings"])))
        return cost, answer

    for name, path in (("healthy", twin(MODELS["minilm"], "float16")), ("faulty", faulty)):
        answers, remote = set(), f"{path}@ort:host={options.host},python={options.python}"
        costs = in_turn({"here": partial(command, path), "there": partial(command, remote)}, 3)
        ratio = costs["there"].seconds / costs["here"].seconds
        print(f"{name}: {costs['here'].seconds:.1f} s here, and {ratio:.2f} times that through ssh")
        expect(len(answers) == 1, f"the {name} copy gets other findings through ssh")
        expect(ratio <= 2, f"the {name} copy takes {ratio:.1f} times as long through ssh")


def main():
    parts = {"webgpu": partial(minilm, WEBGPU), "arm": partial(minilm, ARM), "arm-int8": resnet18, "host": host}
    parser = parser_for(__doc__, parts, ["webgpu"])
    parser.add_argument("--faults", type=int, default=5)
    parser.add_argument("--samples", type=int, default=4, help="for a healthy copy")
    parser.add_argument("--budget", type=float, default=20, help="seconds for the search on a healthy copy")
    parser.add_argument("--no-healthy", action="store_true")
    parser.add_argument("--host", help="a name that your ssh knows")
    parser.add_argument("--python", default="python3", help="on that host")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if "host" in options.parts and not options.host:
        parser.error("the part host needs --host")
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](options, Path(folder))


if __name__ == "__main__":
    run(main)

"""The time to locate one fault in all-MiniLM-L6-v2 (batch 2, length 128), in turn with each peer."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from published import MODELS

import onnxparity

PROGRAMS = Path(sys.executable).parent
FAULTY_NODE = "/encoder/layer.2/intermediate/dense/MatMul"
FAULTY_MODULE = "model.encoder.layer.2.intermediate.dense"


def timed(contenders, rounds):
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            answer = run()
            seconds[name].append(time.perf_counter() - start)
            print(f"{name}: {seconds[name][-1]:.1f} s; {answer}", flush=True)
    ours, theirs = map(statistics.median, seconds.values())
    print(f"medians: {ours:.1f} s against {theirs:.1f} s, which is {theirs / ours:.1f} times as fast\n")


def against_polygraphy(folder, rounds):
    """Whole commands, start-up included."""
    from polygraphy.json import save_json

    reference, inputs = MODELS["minilm"].path(), MODELS["minilm"].inputs(np.random.default_rng(0))
    model = onnx.load(reference)
    name = next(node.input[1] for node in model.graph.node if node.name == FAULTY_NODE)
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(1.02), name))
    onnx.save(model, folder / "faulty.onnx")
    save_json([inputs], str(folder / "inputs.json"))

    def command(program, *arguments):
        return subprocess.run([PROGRAMS / program, *arguments], cwd=folder, capture_output=True, text=True).stdout

    def ours():
        command("onnxparity", "compare", reference, "faulty.onnx", "--inputs", "inputs.json", "--json", "report.json")
        return [finding["candidate_nodes"] for finding in json.loads((folder / "report.json").read_text())["findings"]]

    def theirs():
        marked = ["--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", "inputs.json"]
        command("polygraphy", "run", reference, *marked, "--save-outputs", "outputs.json")
        log = command("polygraphy", "run", "faulty.onnx", *marked, "--load-outputs", "outputs.json")
        return f"flags {log.count('FAILED | Output')} tensors"

    timed({"onnxparity": ours, "Polygraphy": theirs}, rounds)


def against_torch(folder, rounds):
    """In one process, after the export. The fault is in the exported graph."""
    import onnx_ir
    import torch.onnx.verification
    from exports import SUBJECTS, export

    module, inputs, outputs, axes = SUBJECTS["bert"](np.random.default_rng(0))
    program = export(None, module, inputs, outputs, axes, dynamo=True)
    bias = program.model.graph.initializers[f"{FAULTY_MODULE}.bias"]
    bias.const_value = onnx_ir.tensor(bias.const_value.numpy() * np.float32(1.02), name=bias.name)
    program.save(folder / "exported.onnx")

    def ours():
        return [finding.module for finding in onnxparity.compare(module, folder / "exported.onnx", inputs).findings]

    def theirs():
        tensors = tuple(map(torch.from_numpy, inputs.values()))
        found = torch.onnx.verification.verify_onnx_program(program, tensors, compare_intermediates=True)
        return f"{sum(info.max_abs_diff > 1e-4 for info in found)} of {len(found)} values differ by more than 1e-4"

    timed({"onnxparity": ours, "verify_onnx_program": theirs}, rounds)


def main():
    peers = {"polygraphy": against_polygraphy, "torch": against_torch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=peers, default=list(peers))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for peer in options.peers:
        with tempfile.TemporaryDirectory() as folder:
            peers[peer](Path(folder), options.rounds)


if __name__ == "__main__":
    main()

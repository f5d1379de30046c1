"""The time to locate one fault in an export of all-MiniLM-L6-v2, in turn with torch.onnx.verification."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring import Cost, in_turn

import onnxparity

FAULTY_MODULE = "model.encoder.layer.2.intermediate.dense"


def timed(contend):
    start = time.perf_counter()
    answer = contend()
    return Cost(time.perf_counter() - start), answer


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

    costs = in_turn({"onnxparity": lambda: timed(ours), "verify_onnx_program": lambda: timed(theirs)}, rounds)
    print(f"{costs['verify_onnx_program'].seconds / costs['onnxparity'].seconds:.1f} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    with tempfile.TemporaryDirectory() as folder:
        against_torch(Path(folder), parser.parse_args().rounds)


if __name__ == "__main__":
    main()

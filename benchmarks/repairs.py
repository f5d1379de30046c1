"""`--repro` and `--fix` on faults planted in published models, and `--fix` on a quantized one.

python benchmarks/repairs.py --models minilm resnet50 --faults 12 --seed 1
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from faults import Bench, difference, outputs_of
from published import MODELS

import onnxparity

WITHOUT_US = "import runpy, sys; sys.modules['onnxparity'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
SENTENCES = [
    "The cat sat on the mat and watched the rain.",
    "Quantization trades accuracy for speed.",
    "A storm closed the harbour for three days.",
    "She wrote the report over the weekend.",
    "Bread rises faster in a warm kitchen.",
    "The committee will vote on Thursday.",
    "How do I reset my password?",
    "Two trains left the station at noon.",
]
UNSEEN_SENTENCES = [
    "Interest rates rose again in March.",
    "He plays the violin in a small orchestra.",
    "Water boils at a lower temperature on a mountain.",
    "Please send the invoice before Friday.",
    "The museum reopens after a long renovation.",
    "Where can I buy a bus ticket?",
    "Dogs need a walk twice a day.",
    "The compiler rejects this program with a type error, and nobody knows why.",
]


def nodes_in(path):
    return sum(node.op_type != "Constant" for node in onnx.load(path, load_external_data=False).graph.node)


def planted(bench, number, folder):
    if not (fault := bench.plant(number)) or not fault["large"]:
        return None
    repro, fixed = folder / f"repro-{number}", folder / "fixed.onnx"
    result = onnxparity.compare(bench.published.path(), bench.path, bench.inputs, repro=repro, fix=fixed)
    row = {"model": bench.published.name, **fault, "reproduces": False, "fixed": False, "fix": result.fix.summary}
    if result.repro.path:
        done = subprocess.run([sys.executable, "-c", WITHOUT_US, repro / "repro.py"], capture_output=True)
        sizes = [nodes_in(path) for path in sorted(repro.glob("*.onnx"))]
        # The fault is one node of the candidate, and whatever that node was fused from in the reference.
        most = [4, 3 + max(len(result.findings[0].reference_nodes), 1)]
        row |= {"reproduces": done.returncode == 1, "sizes": sizes}
        row["small"] = len(sizes) == 2 and all(size <= bound for size, bound in zip(sizes, most, strict=True))
    if result.fix.path:
        unseen = bench.published.inputs(np.random.default_rng(bench.seed + 1000))
        error = difference(outputs_of(bench.published.path(), unseen), outputs_of(fixed, unseen))
        row["fixed"] = error <= max(1e-4, 10 * bench.twin_difference[fault["rewrite"]])
        row["growth"] = nodes_in(fixed) - nodes_in(bench.path)
    return row


def quantized(folder):
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic
    from tokenizers import Tokenizer

    minilm, candidate, fixed = MODELS["minilm"], folder / "quantized.onnx", folder / "fixed.onnx"
    tokenizer = Tokenizer.from_file(hf_hub_download(minilm.repo, "tokenizer.json"))
    tokenizer.enable_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    seen, unseen = (
        {
            name: np.array([getattr(row, field) for row in tokenizer.encode_batch(texts)])
            for name, field in fields.items()
        }
        for texts in (SENTENCES, UNSEEN_SENTENCES)
    )
    quantize_dynamic(minilm.path(), candidate)
    (expected,) = outputs_of(minilm.path(), unseen)

    def error(path):
        return np.linalg.norm(outputs_of(path, unseen)[0] - expected) / np.linalg.norm(expected)

    print(f"\nquantized: relative L2 error on unseen sentences {error(candidate):.3f}")
    for required in ("cosine>=0.97", "cosine>=0.99"):
        assert onnxparity.compare(minilm.path(), candidate, seen, require=[required], fix=fixed).fix.path
        weights = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(fixed).graph.initializer]
        share = sum(each.nbytes for each in weights if each.itemsize == 1) / sum(each.nbytes for each in weights)
        print(f"{required}: {error(fixed):.3f}; {share:.0%} of the weights' bytes are int8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=["minilm", "resnet50", "dinov2", "distilgpt2"])
    parser.add_argument("--faults", type=int, default=12, help="for each model")
    parser.add_argument("--only", type=int, nargs="+", help="run just the faults of these numbers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-quantized", action="store_true")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            bench = Bench(MODELS[name], options.seed, folder)
            for number in options.only or range(options.faults):
                if row := planted(bench, number, Path(folder)):
                    rows.append(row)
                    print(json.dumps(row), flush=True)
        marks = {key: sum(bool(row.get(key)) for row in rows) for key in ("reproduces", "small", "fixed")}
        close = sum(row["fixed"] and abs(row["growth"]) <= 4 for row in rows)
        print(f"of {len(rows)} large faults: {marks}; {close} fixed within four nodes of the candidate's size")
        if not options.no_quantized:
            quantized(Path(folder))


if __name__ == "__main__":
    main()

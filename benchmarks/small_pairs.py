"""The time of many comparisons of small pairs in one process, as in a test suite, at the default settings."""

import argparse
import statistics
import time
from collections import defaultdict
from itertools import cycle

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import onnxparity

PLAIN = "p = MatMul(x, w1) h = Add(p, b) a = Relu(h) q = MatMul(a, w2) s = Add(q, x) y = Tanh(s)"
FUSED = PLAIN.replace("p = MatMul(x, w1) h = Add(p, b)", "h = Gemm(x, w1, b)")
HALF = """n = Cast<to=10>(x) p = MatMul(n, w1) h = Add(p, b) a = Relu(h) q = MatMul(a, w2) s = Add(q, n) t = Tanh(s)
    y = Cast<to=1>(t)"""


def model(body, weights, dtype=np.float32):
    header = '<ir_version: 10, opset_import: ["" : 17]> g (float[4,32] x) => (float[4,32] y)'
    proto = onnx.parser.parse_model(f"{header} {{ {body} }}")
    proto.graph.initializer.extend(numpy_helper.from_array(each.astype(dtype), name) for name, each in weights.items())
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


# Each makes a candidate from the reference's weights, and has the nodes that should be blamed.
KINDS = {
    "same": (lambda weights: model(PLAIN, weights), []),
    "fused": (lambda weights: model(FUSED, weights), []),
    "float16": (lambda weights: model(HALF, weights, np.float16), []),
    "wrong weight": (lambda weights: model(PLAIN, weights | {"w2": weights["w2"] * 1.02}), ["q"]),
    "wrong operator": (lambda weights: model(PLAIN.replace("Relu", "Elu"), weights), ["a"]),
}


def pair(kind, seed):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (32, 64), "b": (64,), "w2": (64, 32)}
    weights = {name: rng.standard_normal(shape) / 8 for name, shape in shapes.items()}
    return model(PLAIN, weights), KINDS[kind][0](weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100)
    count = parser.parse_args().pairs
    seconds = defaultdict(list)
    for seed, kind in zip(range(count), cycle(KINDS)):
        sides = pair(kind, seed)
        start = time.perf_counter()
        result = onnxparity.compare(*sides)
        seconds[kind].append(time.perf_counter() - start)
        blamed = [node for finding in result.findings for node in finding.candidate_nodes]
        assert blamed == KINDS[kind][1] and result.ok == (not blamed), result
    for kind, each in seconds.items():
        print(f"{kind}: {len(each)} pairs, median {1000 * statistics.median(each):.0f} ms")
    print(f"{count} comparisons, with imports and the start of the workers: {sum(map(sum, seconds.values())):.1f} s")


if __name__ == "__main__":
    main()

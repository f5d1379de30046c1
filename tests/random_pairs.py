"""A clean and a faulty copy of each random graph, and what the verdict on each must be.

The truth comes from plain ONNX Runtime on the pair's samples, also where `compare` is not given them. A copy's *error*
is the largest error of an element over its output's spread, at the worst output and sample. The *spread* is the
standard deviation of the reference's output without its sentinels, or the largest magnitude where that output is
constant or has fewer than 8 elements. A sentinel's own error is taken over its own size.
An output that is zero but for rounding says nothing. Neither do ArgMax's labels,
whose scores are an output too, except that a copy with another label is not clean.

A clean copy is in its group if its error is at most 5%, and must then raise no alarm. A faulty copy is in its group if
its error is over 5% and over ten times the clean copy's, and must then not pass. A copy that the full checker or ONNX
Runtime rejects is left out.
"""

import copy
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import rewrites
from onnxruntime.quantization import QuantFormat, QuantType
from planting import FLOAT_KINDS, QUANTIZED_KINDS, plant
from random_graphs import LABELS, SENTINELS, ZERO, pick, random_graph

import onnxparity

FORMS = ("float32", "float16", "static", "dynamic")
LARGE, TIMES_CLEAN = 0.05, 10
FEW_ELEMENTS = 8
# Most faults are too small for their group, and most int8 recipes too coarse for theirs, so a seed draws several.
FAULT_DRAWS, RECIPE_DRAWS = 8, 3
CALIBRATION_SAMPLES = 64


def outputs_of(model, samples):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, sample), strict=True)) for sample in samples]


def output_error(expected, actual):
    if expected.shape != actual.shape or not np.isfinite(actual).all():
        return np.inf
    signal = expected[~np.isin(expected, SENTINELS)].astype(np.float64)
    if not (magnitude := np.abs(signal).max(initial=0)):
        return 0.0
    is_flat = signal.size < FEW_ELEMENTS or signal.std() < 1e-6 * magnitude  # a few steps of float32
    scale = np.where(np.isin(expected, SENTINELS), np.abs(expected), magnitude if is_flat else signal.std())
    return float((np.abs(actual.astype(np.float64) - expected) / scale).max())


def error(expected, actual):
    return max(
        output_error(ours[name], theirs[name])
        for ours, theirs in zip(expected, actual, strict=True)
        for name in ours.keys() - {ZERO, LABELS}
    )


def recipe(form, graph, rng):
    """Draws a correct conversion to the form: a function of a model, and its description."""
    if form == "float32":
        rewrite = pick(rng, rewrites.fused, rewrites.slimmed, rewrites.algebraic)
        return rewrite, rewrite.__name__
    if form == "float16":
        # Mixed precision: a mask of -1e9 that stays in float32 is not clamped, and is cast to an infinity.
        kept = [node.name for node in graph.model.graph.node if node.op_type == "Where"] * pick(rng, 0, 1, 1)
        return partial(rewrites.float16, node_block_list=kept), "float16" + " but Where" * bool(kept)
    # Full-range signed weights overflow in the kernels for x86 without VNNI, which would be no clean copy.
    weights, reduced = pick(rng, (QuantType.QUInt8, False), (QuantType.QInt8, True))
    operators = pick(rng, None, ["Conv", "MatMul", "Gemm"], ["MatMul", "Gemm"], ["Conv"])
    options = {"per_channel": pick(rng, False, True), "weight_type": weights, "reduce_range": reduced}
    options["op_types_to_quantize"] = operators
    convert = rewrites.dynamic_int8
    if form == "static":
        options["quant_format"] = pick(rng, QuantFormat.QDQ, QuantFormat.QOperator)
        options["activation_type"] = pick(rng, QuantType.QUInt8, weights)
        convert = partial(rewrites.static_int8, samples=[graph.sample(rng) for _ in range(CALIBRATION_SAMPLES)])
    return partial(convert, **options), " ".join(f"{name}={value}" for name, value in options.items())


@dataclass
class Copy:
    model: onnx.ModelProto
    description: str
    error: float
    in_group: bool


@dataclass
class Pair:
    seed: int
    form: str
    has_inputs: bool
    reference: onnx.ModelProto
    samples: list
    copies: dict = field(default_factory=dict)  # "clean" and "faulty", where a valid one came about
    invalid: int = 0  # the copies that were drawn and left out

    def save(self, folder):
        (folder / "inputs").mkdir(parents=True, exist_ok=True)
        onnx.save(self.reference, folder / "reference.onnx")
        for kind, each in self.copies.items():
            onnx.save(each.model, folder / f"{kind}.onnx")
        for index, sample in enumerate(self.samples):
            np.savez(folder / "inputs" / f"{index}.npz", **sample)


def form_of(seed):
    return FORMS[seed % len(FORMS)]


def clean_copy(pair, graph, expected, rng):
    """Gives the pair the first clean copy that is in its group, or else the closest, and returns its conversion."""
    drawn = []
    for _ in range(RECIPE_DRAWS):
        convert, description = recipe(pair.form, graph, rng)
        try:
            model = convert(copy.deepcopy(graph.model))
            actual = outputs_of(model, pair.samples)
        except Exception:  # the converter's own fault
            pair.invalid += 1
            continue
        if pair.form in ("static", "dynamic") and len(model.graph.initializer) <= len(graph.model.graph.initializer):
            continue  # no scale was added, so the recipe names no operator of this graph
        moved = error(expected, actual)
        same_labels = all(np.array_equal(a.get(LABELS), b.get(LABELS)) for a, b in zip(expected, actual, strict=True))
        drawn.append((Copy(model, description, moved, moved <= LARGE and same_labels), convert))
        if drawn[-1][0].in_group:
            break
    if not drawn:
        return None
    pair.copies["clean"], convert = min(drawn, key=lambda each: (not each[0].in_group, each[0].error))
    return convert


def faulty_copy(pair, convert, expected, rng):
    """Gives the pair the first faulty copy that is in its group."""
    clean, is_late = pair.copies["clean"], rng.random() < 0.25
    kinds = QUANTIZED_KINDS if is_late and pair.form in ("static", "dynamic") else FLOAT_KINDS
    for _ in range(FAULT_DRAWS):
        model = copy.deepcopy(clean.model if is_late else pair.reference)
        if not (fault := plant(model, pick(rng, *kinds), rng)):
            continue
        place = f"{model.graph.node[fault[0]].name}, {'after' if is_late else 'before'} {clean.description}"
        try:
            model = model if is_late else convert(model)
            moved = error(expected, outputs_of(model, pair.samples))
        except Exception:
            pair.invalid += 1
            continue
        if moved > max(LARGE, TIMES_CLEAN * clean.error):
            pair.copies["faulty"] = Copy(model, f"{fault[1]} at {place}", moved, in_group=True)
            return


def random_pair(seed):
    graph, rng = random_graph(seed), np.random.default_rng([seed, 1])
    samples = [graph.sample(rng) for _ in range(rng.integers(1, 4))]
    pair = Pair(seed, form_of(seed), seed // len(FORMS) % 2 == 0, graph.model, samples)
    expected = outputs_of(graph.model, samples)
    is_finite = all(np.isfinite(value).all() for outputs in expected for value in outputs.values())
    if is_finite and (convert := clean_copy(pair, graph, expected, rng)):
        faulty_copy(pair, convert, expected, rng)
    if rng.random() < 0.5:
        for each in pair.copies.values():
            rewrites.rename(each.model, rng)
            each.description += ", renamed"
    return pair


@dataclass(frozen=True)
class Answer:
    seed: int
    form: str
    has_inputs: bool
    kind: str  # "clean" or "faulty"
    description: str
    error: float
    verdict: str
    summary: str
    mistake: str | None  # "false pass", "inconclusive", "false alarm" or "crash"

    def __str__(self):
        return (
            f"{self.mistake or 'right'}: seed {self.seed}, {self.form}, {'with' if self.has_inputs else 'without'} "
            f"inputs, {self.kind} ({self.description}), error {self.error:.2g}: {self.verdict}: {self.summary}"
        )


def mistake_of(kind, result):
    if kind == "clean":
        return None if result.ok else "false alarm"
    return "false pass" if result.ok else "inconclusive" if result.verdict == "inconclusive" else None


def answers(pair):
    """What `compare` says of each copy that is in its group: `answers(random_pair(seed))`."""
    found = []
    with tempfile.TemporaryDirectory() as name:
        folder, inputs = Path(name), pair.samples if pair.has_inputs else None
        pair.save(folder)
        for kind, each in pair.copies.items():
            if not each.in_group:
                continue
            try:
                result = onnxparity.compare(folder / "reference.onnx", folder / f"{kind}.onnx", inputs, seed=pair.seed)
                said = result.verdict, " ".join(result.summary.split()), mistake_of(kind, result)
            except Exception as exception:
                said = "exception", repr(exception), "crash"
            found.append(Answer(pair.seed, pair.form, pair.has_inputs, kind, each.description, each.error, *said))
    return found

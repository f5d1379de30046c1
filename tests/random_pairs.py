"""A healthy and a harmful copy of each random graph, and what `compare` says of them.

tests/harm.py defines the two groups, and what a clear answer and a channel that matters are. It measures on the pair's
samples, also where `compare` is not given them. A pair has a clean copy and one of the other two:

- "clean": a correct conversion, which is healthy if any of those drawn was;
- "lossy": a correct conversion that is harmful all the same;
- "faulty": the clean conversion with a planted fault that is harmful.

A healthy copy must pass, and a harmful one must not. A copy that the full checker or ONNX Runtime rejects is left out.

Some copies are compared without inputs, but never a lossy one, whose harm depends on the data, nor a healthy quantized
one, which cannot pass without them. Some are compared with a `--require` that they meet on the graph's first head. A
harmful copy then has its harm in another head, since the user has accepted the loss in that one.
"""

import copy
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import rewrites
from harm import FLOAT_CEILING, QUANTIZED_CEILING, Truth, unit_vectors
from onnxruntime.quantization import QuantFormat, QuantType
from planting import FLOAT_KINDS, QUANTIZED_KINDS, plant
from random_graphs import Output, pick, random_graph

from onnxparity import compare

FORMS = ("float32", "float16", "static", "dynamic")
QUANTIZED_FORMS = ("static", "dynamic")
LEAST_ENTRIES = 32  # so that a tenth of the answers is several, and a spread is known to about an eighth
# Most faults are too small for their group, and many recipes too coarse for theirs, so a seed draws several.
FAULT_DRAWS, RECIPE_DRAWS = 12, 8
LOSSY_DRAWS = 3  # further conversions, since the first healthy one often comes before any harmful one
FAULTS_TO_CHOOSE_FROM = 3  # most faults wreck an output, which any judge sees, so the mildest of a few is kept
FRAGILE_BLOCKS = ("head", "cancellation", "variance")
CALIBRATION_ENTRIES = 128  # four times the samples, so that few of their values are clipped
# Few graphs can take a requirement, so most of those get one.
SHARE_WITHOUT_INPUTS, SHARE_WITH_REQUIREMENT = 0.25, 0.8


def top1(expected, actual):
    return np.mean(expected.argmax(axis=1) == actual.argmax(axis=1))


def cosine(expected, actual):
    return np.mean(np.sum(unit_vectors(expected) * unit_vectors(actual), axis=1))


# By the role of the output, a metric and the bounds that users ask of it.
REQUIREMENTS = {
    "logits": (top1, (0.9, 0.95, 0.99)),
    "probabilities": (top1, (0.9, 0.95, 0.99)),
    "embedding": (cosine, (0.95, 0.99)),
}


@dataclass(frozen=True)
class Requirement:
    output: Output
    metric: Callable
    bound: float

    def __str__(self):
        return f"{self.metric.__name__}>={self.bound}"

    def holds(self, change):
        with np.errstate(all="ignore"):
            return all(self.metric(change.expected, rows) >= self.bound for rows in change.runs)


def requirement_for(graph, rng):
    """Draws a requirement on the first head, or None. That head's name must tell which metric fits it."""
    first = graph.outputs[0]
    if first.is_bare or first.role not in REQUIREMENTS or rng.random() >= SHARE_WITH_REQUIREMENT:
        return None
    if len(graph.model.graph.output[0].type.tensor_type.shape.dim) == 4:  # a map has neither of these metrics
        return None
    metric, bounds = REQUIREMENTS[first.role]
    return Requirement(first, metric, pick(rng, *bounds))


def nodes_of(model, blocks):
    return [node.name for node in model.graph.node if node.name.startswith(blocks)]


def float16_recipe(graph, spared, rng):
    if spared:
        return partial(rewrites.mixed_float16, kept=nodes_of(graph.model, spared)), "float16"
    # A mask of -1e9 that stays in float32 is not clamped, and is cast to an infinity.
    kept = [node.name for node in graph.model.graph.node if node.op_type == "Where"] * pick(rng, 0, 1)
    return partial(rewrites.float16, node_block_list=kept), "float16" + " but Where" * bool(kept)


def int8_recipe(form, graph, spared, rng):
    # Full-range signed weights overflow in the kernels for x86 without VNNI, which would be no correct conversion.
    weights, reduced = pick(rng, (QuantType.QUInt8, False), (QuantType.QInt8, True))
    operators = pick(rng, None, None, ["Conv", "MatMul", "Gemm"], ["MatMul", "Gemm"])
    options = {"per_channel": pick(rng, False, True), "weight_type": weights, "reduce_range": reduced}
    options["op_types_to_quantize"] = operators
    convert = rewrites.dynamic_int8
    if form == "static":
        options["quant_format"] = pick(rng, QuantFormat.QDQ, QuantFormat.QOperator)
        options["activation_type"] = pick(rng, QuantType.QUInt8, weights)
        convert = partial(rewrites.static_int8, samples=graph.samples(rng, CALIBRATION_ENTRIES))
    description = " ".join(f"{name}={value}" for name, value in options.items())
    kept = nodes_of(graph.model, spared)
    options["nodes_to_exclude"] = kept + [f"{name}_MatMul" for name in kept]  # a Gemm's name once it is split
    return partial(convert, **options), description


def recipe(form, graph, spared, rng):
    """Draws a correct conversion to the form: a function of a model, and its description.

    The blocks whose names start with one of `spared` stay in float32.
    """
    if form == "float32":
        rewrite = pick(rng, rewrites.fused, rewrites.slimmed, rewrites.algebraic)
        return rewrite, rewrite.__name__
    draw = float16_recipe if form == "float16" else partial(int8_recipe, form)
    convert, description = draw(graph, spared, rng)
    return convert, description + f" but {'/'.join(spared)}" * bool(spared)


@dataclass
class Copy:
    model: onnx.ModelProto
    description: str
    changes: dict  # by the output's name
    convert: Callable | None = None  # what made a correct copy from the reference
    group: str | None = None  # "healthy" or "harmful"
    reason: str = ""  # why it is in that group
    has_inputs: bool = True
    require: str | None = None

    @property
    def worst(self):
        return max(change.worst for change in self.changes.values())

    def harms(self, clean=None):
        """How each harmed output is harmed, by its name. `clean` is given if a fault was planted."""
        harms = {name: change.harm(clean and clean.changes[name]) for name, change in self.changes.items()}
        return {name: harm for name, harm in harms.items() if harm}


@dataclass
class Pair:
    seed: int
    form: str
    reference: onnx.ModelProto
    samples: list
    copies: dict = field(default_factory=dict)  # "clean", "lossy" and "faulty", where a valid one came about
    invalid: int = 0  # the copies that were drawn and left out

    def command(self, kind):
        """The command that compares a copy as `answers` does, in the folder that `save` writes."""
        each = self.copies[kind]
        words = ["onnxparity", "compare", "reference.onnx", f"{kind}.onnx", "--seed", str(self.seed)]
        words += ["--inputs", "inputs"] if each.has_inputs else []
        words += ["--require", each.require] if each.require else []
        return shlex.join([*words, "--diagnosis-time", "0"])

    def save(self, folder):
        (folder / "inputs").mkdir(parents=True, exist_ok=True)
        onnx.save(self.reference, folder / "reference.onnx")
        lines = ['cd "$(dirname "$0")"']
        for kind, each in self.copies.items():
            onnx.save(each.model, folder / f"{kind}.onnx")
            if each.group:
                lines += [f"# {each.group}: {each.reason} ({each.description})", self.command(kind)]
        (folder / "replay.sh").write_text("\n".join(lines) + "\n")
        for index, sample in enumerate(self.samples):
            np.savez(folder / "inputs" / f"{index:02}.npz", **sample)


def form_of(seed):
    return FORMS[seed % len(FORMS)]


def correct_copy(pair, graph, truth, spared, rng):
    """Draws a conversion. Returns None if it fails or converts nothing."""
    convert, description = recipe(pair.form, graph, spared, rng)
    try:
        model = convert(copy.deepcopy(graph.model))
        changes = truth.changes(model, pair.form == "float16")
    except Exception:  # the converter's own fault
        pair.invalid += 1
        return None
    if pair.form in QUANTIZED_FORMS and not any(tensor.name.endswith("_scale") for tensor in model.graph.initializer):
        return None
    return Copy(model, description, changes, convert)


def clean_copy(pair, graph, truth, rng):
    """The first healthy conversion, or else the closest, or None."""
    ceiling, drawn = QUANTIZED_CEILING if pair.form in QUANTIZED_FORMS else FLOAT_CEILING, []
    for draw in range(RECIPE_DRAWS):
        # Users convert everything first, and keep the fragile parts in float32 if that goes badly.
        if each := correct_copy(pair, graph, truth, FRAGILE_BLOCKS if draw % 2 else (), rng):
            if all(change.is_healthy(ceiling) for change in each.changes.values()):
                reason = f"the worst channel is off by {each.worst:.2g} of its spread"
                return replace(each, group="healthy", reason=reason)
            drawn.append(each)
    return mildest(drawn)


def lossy_copy(pair, graph, truth, spared, rng):
    """The mildest of a few conversions that is harmful, or None."""
    if pair.form == "float32":
        return None
    drawn = [correct_copy(pair, graph, truth, spared, rng) for _ in range(LOSSY_DRAWS)]
    return mildest([each for each in drawn if each and each.harms()])


def faulty_copy(pair, truth, blocks, rng):
    """The mildest of a few harmful copies with a planted fault, or None. Any `blocks` say where the fault goes."""
    clean, is_late, drawn = pair.copies["clean"], rng.random() < 0.25 and not blocks, []
    kinds = QUANTIZED_KINDS if is_late and pair.form in QUANTIZED_FORMS else FLOAT_KINDS
    for _ in range(FAULT_DRAWS):
        model = copy.deepcopy(clean.model if is_late else pair.reference)
        names = [node.name for node in model.graph.node]
        spare = [index for index, name in enumerate(names) if blocks and not name.startswith(blocks)]
        if not (fault := plant(model, pick(rng, *kinds), rng, spare)):
            continue
        description = f"{fault[1]} at {names[fault[0]]}, {'after' if is_late else 'before'} {clean.description}"
        try:
            model = model if is_late else clean.convert(model)
            each = Copy(model, description, truth.changes(model, pair.form == "float16"))
        except Exception:
            pair.invalid += 1
            continue
        if each.harms(clean):
            drawn.append(each)
        if len(drawn) == FAULTS_TO_CHOOSE_FROM:
            break
    return mildest(drawn)


def mildest(copies):
    return min(copies, key=lambda each: each.worst, default=None)


def as_harmful(each, clean, requirement):
    """Puts a copy in the harmful group, with the requirement if it meets that and has its harm in another head."""
    harms, require = each.harms(clean), None
    if requirement and requirement.holds(each.changes[requirement.output.name]):
        elsewhere = {name: harm for name, harm in harms.items() if name != requirement.output.name}
        if elsewhere:
            harms, require = elsewhere, str(requirement)
    return replace(each, group="harmful", reason="; ".join(harms.values()), require=require)


def add_copies(pair, graph, truth, rng):
    if not (clean := clean_copy(pair, graph, truth, rng)):
        return
    pair.copies["clean"] = clean
    requirement, has_inputs = requirement_for(graph, rng), rng.random() >= SHARE_WITHOUT_INPUTS
    # `compare` has to guess each output's task, so a healthy copy meets the bound wherever that might be applied.
    changes = [change for change in clean.changes.values() if change.output.role != "residue"]
    if requirement and all(map(requirement.holds, changes)):
        clean.require = str(requirement)
    clean.has_inputs = has_inputs or pair.form in QUANTIZED_FORMS or bool(clean.require)

    # With a requirement, the harm is aimed at the heads that it does not measure.
    first = graph.outputs[0].head
    others = tuple(output.head for output in graph.outputs if requirement and output.head != first)
    if lossy := lossy_copy(pair, graph, truth, (first,) if others else (), rng):
        pair.copies["lossy"] = as_harmful(lossy, None, requirement)
    elif faulty := faulty_copy(pair, truth, others, rng):
        faulty = pair.copies["faulty"] = as_harmful(faulty, clean, requirement)
        faulty.has_inputs = has_inputs or bool(faulty.require)


def random_pair(seed):
    graph, rng = random_graph(seed), np.random.default_rng([seed, 1])
    pair = Pair(seed, form_of(seed), graph.model, graph.samples(rng, LEAST_ENTRIES))
    truth = Truth(graph, pair.samples, rng)
    if all(np.isfinite(rows).all() for rows in truth.expected.values()):
        add_copies(pair, graph, truth, rng)
    if rng.random() < 0.5:
        for each in pair.copies.values():
            rewrites.rename(each.model, rng)
            each.description += ", renamed"
    return pair


@dataclass(frozen=True)
class Answer:
    seed: int
    form: str
    kind: str  # "clean", "lossy" or "faulty"
    copy: Copy
    verdict: str
    summary: str
    mistake: str | None  # "false pass", "inconclusive", "false alarm" or "crash"

    def __str__(self):
        each = self.copy
        how = f"--require '{each.require}'" if each.require else "with inputs" if each.has_inputs else "without inputs"
        return (
            f"{self.mistake or 'right'}: seed {self.seed}, {self.form}, {self.kind} ({each.description}), {how}\n"
            f"  {each.group}: {each.reason}\n  {self.verdict}: {self.summary}"
        )


def mistake_of(group, result):
    if group == "healthy":
        return None if result.exit_code == 0 else "false alarm"
    if result.exit_code == 0:
        return "false pass"
    return "inconclusive" if result.verdict == "inconclusive" else None


def answers(pair, diagnosis_time=0):
    """What `compare` says of each copy that is in a group: `answers(random_pair(seed))`.

    Only the verdict counts, so by default no time goes into a failure's cause.
    """
    found = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pair.save(folder)
        for kind, each in pair.copies.items():
            if not each.group:
                continue
            inputs = folder / "inputs" if each.has_inputs else None
            options = {"seed": pair.seed, "diagnosis_time": diagnosis_time}
            if each.require:
                options["require"] = [each.require]
            try:
                result = compare(folder / "reference.onnx", folder / f"{kind}.onnx", inputs, **options)
                said = result.verdict, " ".join(result.summary.split()), mistake_of(each.group, result)
            except Exception as exception:
                said = "exception", repr(exception), "crash"
            found.append(Answer(pair.seed, pair.form, kind, each, *said))
    return found

"""Two sides tied together by their names, and both run on one sample."""

import gc
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from threading import Thread

import numpy as np

from onnxparity import progress
from onnxparity.errors import UsageError
from onnxparity.findings import Role
from onnxparity.graph.edit import is_narrow
from onnxparity.graph.likeness import computes_the_same
from onnxparity.graph.precision import narrowest_type, precision_rank, quantized_nodes
from onnxparity.once import forget, kept
from onnxparity.sides.side import GraphRun, Run, Side
from onnxparity.tensors.distance import plainly_close
from onnxparity.tensors.files import positional_name
from onnxparity.tensors.layout import turn_between
from onnxparity.tensors.values import (
    Array,
    Dim,
    Spec,
    Values,
    agreement,
    flatten,
    is_float,
    is_integer,
    is_text,
    precise,
    signature,
)
from onnxparity.wording import listing, quoted

_FEWEST_TOKENS = 3
"""The experiment masks some positions in the middle, and watches those before and after them."""
_OPTIONAL_IN_TRANSFORMERS = re.compile(
    r"(pooler_output|past_key_values|cache|present|loss|(\w+_)?(last_hidden_state|hidden_states|attentions))(\.|$)"
)
"""What a Transformers model returns beside the output that its task is about, and exporters leave out."""


def padding_of(run: Run) -> Array | None:
    """Mark the token positions of a run's sample that no other position depends on; None if there are none."""
    matrices = {name: each for name, each in flatten(run.sample).items() if each.ndim == 2 and each.size}
    tokens = {name: each for name, each in matrices.items() if is_integer(each.dtype) and each.max() > 1}
    for name, mask in matrices.items():
        if name not in run.sample or is_text(mask.dtype) or not ((mask == 0) | (mask == 1)).all():
            continue
        # A decoder's mask covers its cache too, and its tokens only the newest positions.
        fitting = [each for each in tokens.values() if len(each) == len(mask) and each.shape[1] <= mask.shape[1]]
        length = max((each.shape[1] for each in fitting), default=0)
        if length < _FEWEST_TOKENS or (mask[:, -length:] == mask[0, -1]).all():
            continue
        own = [each for each in tokens if each in run.sample and tokens[each].shape == (len(mask), length)]
        if (off := kept(run.side, f"padding by {name}", partial(_masking_value, run, name, own))) is not None:
            return np.asarray(mask[:, -length:] == off)
    return None


def _masking_value(run: Run, mask: str, tokens: list[str]) -> int | None:
    """Find the value of the mask that hides a token from the other positions, if just one of the two does."""
    hiding = [value for value in (0, 1) if tokens and _hides(run, mask, value, tokens)]
    return hiding[0] if len(hiding) == 1 else None


def _hides(run: Run, mask: str, value: int, tokens: list[str]) -> bool:
    """Put this value at some positions, change the tokens there, and say whether the others' outputs stay."""
    sample = _first_row(run, mask)
    shape = sample[tokens[0]].shape
    positions = np.arange(shape[1])
    is_masked = (positions >= 1) & (positions <= shape[1] // 2)
    masking = np.full_like(sample[mask], 1 - value)
    masking[:, -shape[1] :][:, is_masked] = value
    masked = sample | {mask: masking}
    others = {name: np.where(is_masked, _other_tokens(masked[name]), masked[name]) for name in tokens}
    runs = run.rerun(masked), run.rerun(masked | others)
    if any(each.failure for each in runs):
        return False
    before, after = (flatten(each.outputs) for each in runs)
    by_position = [name for name, each in before.items() if each.shape[:2] == shape == after[name].shape[:2]]

    def stays(name: str, at: Array) -> bool:
        return plainly_close(before[name][:, at], after[name][:, at])

    # Positions that do not read their own token either are to be predicted, as in infilling, and are no padding.
    unread = [name for name in by_position if stays(name, is_masked)]
    # Such a matrix of several values may also have one row for each text, and be as wide as the text by chance.
    is_pooled = any(before[name].ndim == 2 and np.ptp(precise(before[name][:, is_masked])) > 0 for name in unread)
    is_infilling = bool(by_position) and unread == by_position
    return all(stays(name, ~is_masked) for name in by_position) and not (is_infilling or is_pooled)


def _first_row(run: Run, mask: str) -> Values:
    """Cut the sample down to one row, which the experiment runs four times, if the side declares that it takes one."""
    shapes = [run.side.inputs[own].shape for own in run.inputs.values()]
    is_free = all(shape and not isinstance(shape[0], int) for shape in shapes)
    is_batched = all(np.shape(each)[:1] == run.sample[mask].shape[:1] for each in run.sample.values())
    return {name: each[:1] for name, each in run.sample.items()} if is_free and is_batched else run.sample


def _other_tokens(tokens: Array) -> Array:
    largest = tokens.max()
    return np.where(tokens == largest, largest - 1, largest).astype(tokens.dtype)


@dataclass(frozen=True)
class Pair:
    """Samples and results go by the reference's names."""

    reference: Side
    candidate: Side
    inputs: dict[str, str]
    """The candidate's name for each input that it takes."""
    outputs: dict[str, str]
    """The candidate's name for each output that is compared."""
    has_same_draws: bool = True
    """False if a graph is random by design, and the other side could not be given its draws."""
    lacking: tuple[str, ...] = ()
    """The reference's outputs that the candidate should have, and does not."""

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.reference, self.candidate

    @property
    def by_role(self) -> dict[Role, Side]:
        return {"reference": self.reference, "candidate": self.candidate}

    @property
    def wanted(self) -> dict[str, Spec]:
        """What a sample must hold to suit both sides."""
        ours = self.reference.inputs
        theirs = {name: _as_compared(self.candidate, own, ours.get(name, Spec())) for name, own in self.inputs.items()}
        return {name: _stricter(ours.get(name, Spec()), theirs.get(name, Spec())) for name in {**ours, **theirs}}

    @property
    def padded_ends(self) -> frozenset[str]:
        return self.reference.padded_ends & self.candidate.padded_ends

    def is_one_model(self) -> bool:
        """Say whether the sides are the same graph on the same runtime, paired as they stand."""
        ours, theirs = self.reference.onnx, self.candidate.onnx
        if not (ours and theirs) or ours.later or theirs.later or ours.engine.options != theirs.engine.options:
            return False
        is_in_order = list(self.outputs.items()) == list(zip(ours.outputs, theirs.outputs, strict=False))
        is_straight = is_in_order and self.inputs == unchanged(self.inputs) and ours.engine.computes_like(theirs.engine)
        return is_straight and computes_the_same(ours.graph, theirs.graph)

    def with_side(self, role: Role, side: Side) -> "Pair":
        """Where one side plays both roles, it is replaced in both."""
        ours, theirs = (side if each is self.by_role[role] else each for each in self.sides)
        return replace(self, reference=ours, candidate=theirs)

    def run_side(self, role: Role, sample: Values) -> Run:
        """Run one side on a sample."""
        if role == "reference":
            return self.reference.run_as(role, sample, unchanged(self.reference.inputs), unchanged(self.outputs))
        return self.candidate.run_as(role, sample, self.inputs, self.outputs)

    def run(
        self, sample: Values, *, given: bool = True, origin: "Trial | None" = None, at_once: bool = False
    ) -> "Trial":
        """Run both sides on a sample. `at_once` pays on the first, since loading a model keeps only one core busy."""
        if not at_once or self.reference is self.candidate:
            return Trial(self, self.run_side("reference", sample), self.run_side("candidate", sample), given, origin)
        progress.say("running both sides")
        done: Future[Run] = Future()

        def run_candidate() -> None:
            try:
                done.set_result(self.run_side("candidate", sample))
            except Exception as error:
                done.set_exception(error)

        # A daemon, so that Ctrl-C does not wait for a side that hangs.
        Thread(target=run_candidate, daemon=True).start()
        return Trial(self, self.run_side("reference", sample), done.result(), given, origin)


def pair_inputs(reference: Side, candidate: Side, names: Mapping[str, str], notes: list[str]) -> dict[str, str]:
    inputs = _matched("input", reference.inputs, candidate.inputs, names, notes)
    own_inputs = [name for name in candidate.inputs if name not in inputs.values()]
    both = f"  the reference takes: {signature(reference.inputs)}\n  the candidate takes: {signature(candidate.inputs)}"
    if own_inputs and len(inputs) < len(reference.inputs):
        raise UsageError(f"cannot tell which input is which: pair them with --map a=b\n{both}")
    for name, own in inputs.items():
        if not _compatible(reference.inputs[name], _as_compared(candidate, own, reference.inputs[name])):
            raise UsageError(f'no value of "{name}" suits both sides\n{both}')
    return inputs | unchanged(own_inputs)


def pair_outputs(
    reference: Side, candidate: Side, names: Mapping[str, str], chosen: Sequence[str], notes: list[str]
) -> dict[str, str]:
    for ours, theirs in names.items():
        kinds = ((reference.inputs, candidate.inputs), (reference.outputs, candidate.outputs))
        if not any(ours in left and theirs in right for left, right in kinds):
            raise UsageError(
                f"--map {ours}={theirs} pairs neither two inputs nor two outputs\n"
                f"  the reference has: {listing([*reference.inputs, *reference.outputs], 20)}\n"
                f"  the candidate has: {listing([*candidate.inputs, *candidate.outputs], 20)}"
            )
    outputs = _matched("output", reference.outputs, candidate.outputs, names, notes)
    if not outputs:
        raise UsageError("one side gives no output that is a tensor")
    if unknown := [name for name in chosen if name not in (*outputs, *outputs.values())]:
        raise UsageError(f"the sides share no output {quoted(unknown)}, only {quoted(outputs, 20)}")
    if chosen:
        return {name: own for name, own in outputs.items() if name in chosen or (own in chosen and own not in outputs)}
    for role, side, paired in (("reference", reference, outputs), ("candidate", candidate, outputs.values())):
        if alone := [name for name in side.outputs if name not in paired]:
            notes.append(unpaired_outputs(alone, role))
    return outputs


def lacking_outputs(reference: Side, candidate: Side, paired: Mapping[str, str]) -> tuple[str, ...]:
    """List the reference's outputs that have no partner, but for those that a candidate may well leave out."""
    keeps_its_state = not any(map(is_cache, candidate.inputs))
    # An output that only the candidate has may be one of those under another name.
    has_others = any(own not in paired.values() and not is_cache(own) for own in candidate.outputs)

    def may_lack(name: str) -> bool:
        is_optional = reference.program and _OPTIONAL_IN_TRANSFORMERS.match(name) and (is_cache(name) or not has_others)
        return bool(is_optional) or (keeps_its_state and is_cache(name))

    return tuple(name for name in reference.outputs if name not in paired and not may_lack(name))


def without_caches(outputs: dict[str, Array]) -> dict[str, Array]:
    """Leave out a decoder's caches. They are no answers, and show in the logits of the next steps."""
    is_decoder = any("logits" in name for name in outputs)
    return {name: each for name, each in outputs.items() if not (is_decoder and is_cache(name))}


def is_cache(name: str) -> bool:
    """Say whether an input or an output is named as a decoder's key-value cache is."""
    return bool(re.match(r"(present|past|cache)(_(key|value|kv|k|v|self|cross|state|layer|conv|param)s?)*[._]\d", name))


def unchanged(names: Iterable[str]) -> dict[str, str]:
    return {name: name for name in names}


def _matched(
    kind: str, ours: dict[str, Spec], theirs: dict[str, Spec], names: Mapping[str, str], notes: list[str]
) -> dict[str, str]:
    """By hand, then by name, then by position."""
    paired = {name: own for name, own in names.items() if name in ours and own in theirs}
    paired |= {name: name for name in ours if name in theirs and name not in (*paired, *paired.values())}
    left, right = [name for name in ours if name not in paired], [own for own in theirs if own not in paired.values()]
    if len(left) == len(right) or (kind == "output" and not paired):
        if kind == "input":  # positions count only among inputs that could be the same
            right.sort(key=lambda own: [not _compatible(ours[name], theirs[own]) for name in left])
        guessed = dict(zip(left, right, strict=False))
        paired |= guessed
        nameless = {positional_name(index) for index in range(len(ours) + len(theirs))}
        if renamed := {name: own for name, own in guessed.items() if nameless.isdisjoint((name, own))}:
            notes.append(paired_by_position(kind, renamed))
    return {name: paired[name] for name in ours if name in paired}


def _as_compared(candidate: Side, name: str, theirs: Spec) -> Spec:
    """Give the candidate's input in the reference's layout, if its graph will be turned to take that."""
    spec = candidate.inputs[name]
    return (
        replace(spec, shape=theirs.shape) if candidate.onnx and theirs != spec and turn_between(theirs, spec) else spec
    )


def _compatible(first: Spec, second: Spec) -> bool:
    if first.dtype is not None and second.dtype is not None and is_float(first.dtype) != is_float(second.dtype):
        return False
    return first.shape is None or second.shape is None or agreement(first.shape, second.shape) >= 0


def _stricter(first: Spec, second: Spec) -> Spec:
    """The narrower type, so that both sides see the same numbers, and every size that either side fixes."""
    dtypes = [spec.dtype for spec in (first, second) if spec.dtype is not None]
    shape: tuple[Dim, ...] | None = first.shape if second.shape is None else second.shape
    if first.shape is not None and second.shape is not None:
        dims = list(zip(first.shape, second.shape, strict=True))
        shape = tuple(other if isinstance(other, int) or one is None else one for one, other in dims)
    kind = second.kind if first.kind == "tensor" else first.kind
    return Spec(min(dtypes, key=lambda dtype: dtype.itemsize, default=None), shape, kind)


@dataclass(frozen=True, eq=False)
class Trial:
    """Both sides' answers to one sample."""

    pair: Pair
    reference: Run
    candidate: Run
    given: bool = True
    """Whether the user supplied the sample."""
    origin: "Trial | None" = None
    """A trial on which the sides agreed, if this one is a variation of it or the next step of decoding."""
    is_typical: bool = True
    """Whether its values are of the samples' size."""
    is_extreme: bool = False
    """Whether the search gave it NaNs, infinities or sizes that are legal and unusual."""

    @property
    def sample(self) -> Values:
        return self.reference.sample

    @property
    def is_as_written(self) -> bool:
        return any(run.engine.rounds_float16 for run in self.graph_runs)

    @cached_property
    def padding(self) -> Array | None:
        """Which token positions of the sample are padding."""
        run = next((run for run in self.runs if not (run.side.recording or run.failure)), None)
        return padding_of(run) if run else None

    @property
    def is_variation(self) -> bool:
        return self.origin is not None and not self.given

    @property
    def runs(self) -> tuple[Run, Run]:
        return self.reference, self.candidate

    @property
    def graph_runs(self) -> list[GraphRun]:
        """The runs whose graphs can be cut up and run again."""
        return [run.onnx for run in self.runs if run.onnx]

    def drop_inner_values(self) -> None:
        """Let go of both sides' inner values, and so of their files, if they have outgrown the memory budget."""
        if any(run.engine.workspace.mappings.outgrow_the_budget() for run in self.graph_runs):
            for run in self.runs:
                forget(run)
            gc.collect()

    def has_failed(self) -> bool:
        """Whether a side gives no answer."""
        return any(run.failure for run in self.runs)

    def other(self, run: Run) -> Run:
        return self.candidate if run.role == "reference" else self.reference

    def with_side(self, role: Role, side: Side, like: Run | None = None) -> "Trial":
        """Run the sample with one side changed, which has the names of the one that it replaces or those of `like`."""
        named = like or getattr(self, role)
        return self.with_run(side.run_as(role, self.sample, named.inputs, named.names))

    def with_answer(self, outputs: Values) -> "Trial":
        """Give the trial as if the candidate had answered so."""
        return replace(self, candidate=replace(self.candidate, outcome=outputs))

    def with_run(self, run: Run) -> "Trial":
        ours, theirs = (run if each.role == run.role else each for each in self.runs)
        pair = replace(self.pair, reference=ours.side, candidate=theirs.side)
        return replace(self, pair=pair, reference=ours, candidate=theirs)


def reduced_kind(pair: Pair) -> str | None:
    """Say how the candidate rounds more than the reference: "quantized", the name of a float type, or None."""
    reference, candidate = pair.reference.onnx, pair.candidate.onnx
    if candidate is None:
        side = pair.candidate
        if side.bits:
            return "quantized"
        is_converted = side.layouts or side.recording
        return side.narrow.name if is_converted and side.narrow and side.narrow != pair.reference.narrow else None
    if reference and precision_rank(reference.graph) >= precision_rank(candidate.graph):
        return None
    if quantized_nodes(candidate.graph):
        return "quantized"
    narrowest = narrowest_type(candidate.graph)
    return narrowest.name if is_narrow(narrowest) else None


def is_either_reduced(pair: Pair) -> bool:
    """Say whether the sides must be shown to give the same answers, since rounding alone may change those."""
    return reduced_kind(pair) is not None or has_one_quantized_side(pair)


def has_one_quantized_side(pair: Pair) -> bool:
    if reduced_kind(pair) == "quantized":
        return True
    is_turned = reduced_kind(replace(pair, reference=pair.candidate, candidate=pair.reference)) == "quantized"
    # A server or a recording may well be quantized alike.
    return is_turned and bool(pair.candidate.onnx or pair.candidate.precision)


# What the report says


def unpaired_outputs(names: Iterable[str], role: str) -> str:
    return f"Not compared: {quoted(names)}, which only the {role} gives. --map a=b pairs outputs."


def paired_by_position(kind: str, pairs: Mapping[str, str]) -> str:
    told = listing(f'"{name}" with "{own}"' for name, own in pairs.items())
    return f"Paired {kind}s by position, as their names differ: {told}."

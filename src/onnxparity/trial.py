"""Two sides tied together by their names, and both run on one sample."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from threading import Thread

from onnxparity import progress
from onnxparity.errors import UsageError
from onnxparity.findings import Role
from onnxparity.sides.base import Side
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.sides.pytorch.side import ModuleSide
from onnxparity.sides.run import GraphRun, Run
from onnxparity.tensors.read import positional_name
from onnxparity.tensors.values import Dim, Spec, Values, is_float, signature
from onnxparity.wording import listing, quoted


@dataclass(frozen=True)
class Pair:
    """Samples and results go by the reference's names."""

    reference: Side
    candidate: Side
    inputs: dict[str, str]
    """The candidate's name for each input that it takes."""
    outputs: dict[str, str]
    """The candidate's name for each output that is compared."""

    @property
    def wanted(self) -> dict[str, Spec]:
        """What a sample must hold to suit both sides."""
        theirs = {name: self.candidate.inputs[own] for name, own in self.inputs.items()}
        ours = self.reference.inputs
        return {name: _stricter(ours.get(name, Spec()), theirs.get(name, Spec())) for name in {**ours, **theirs}}

    def with_side(self, role: Role, side: Side) -> "Pair":
        """Where one side plays both roles, it is replaced in both."""
        old = getattr(self, role)
        ours, theirs = (side if each is old else each for each in (self.reference, self.candidate))
        return replace(self, reference=ours, candidate=theirs)


def pair_inputs(reference: Side, candidate: Side, names: Mapping[str, str], notes: list[str]) -> dict[str, str]:
    inputs = _matched("input", reference.inputs, candidate.inputs, names, notes)
    own_inputs = [name for name in candidate.inputs if name not in inputs.values()]
    both = f"  the reference takes: {signature(reference.inputs)}\n  the candidate takes: {signature(candidate.inputs)}"
    if own_inputs and len(inputs) < len(reference.inputs):
        raise UsageError(f"cannot tell which input is which: pair them with --map a=b\n{both}")
    for name, own in inputs.items():
        if not _compatible(reference.inputs[name], candidate.inputs[own]):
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
            notes.append(f"Not compared: {quoted(alone)}, which only the {role} gives. --map a=b pairs outputs.")
    return outputs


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
        if renamed := [f'"{name}" with "{own}"' for name, own in guessed.items() if nameless.isdisjoint((name, own))]:
            notes.append(f"Paired {kind}s by position, as their names differ: {listing(renamed)}.")
    return {name: paired[name] for name in ours if name in paired}


def _compatible(first: Spec, second: Spec) -> bool:
    if first.dtype is not None and second.dtype is not None and is_float(first.dtype) != is_float(second.dtype):
        return False
    if first.shape is None or second.shape is None:
        return True
    fixed = [(one, other) for one, other in zip(first.shape, second.shape, strict=False) if isinstance(one, int)]
    return len(first.shape) == len(second.shape) and all(
        one == other or not isinstance(other, int) for one, other in fixed
    )


def _stricter(first: Spec, second: Spec) -> Spec:
    """The narrower type, so that both sides see the same numbers, and every size that either side fixes."""
    dtypes = [spec.dtype for spec in (first, second) if spec.dtype is not None]
    shape: tuple[Dim, ...] | None = first.shape if second.shape is None else second.shape
    if first.shape is not None and second.shape is not None:
        dims = list(zip(first.shape, second.shape, strict=True))
        shape = tuple(other if isinstance(other, int) or one is None else one for one, other in dims)
    kind = second.kind if first.kind == "tensor" else first.kind
    return Spec(min(dtypes, key=lambda dtype: dtype.itemsize, default=None), shape, kind)


class Trial:
    def __init__(self, pair: Pair, sample: Values, *, given: bool = True, origin: "Trial | None" = None) -> None:
        self.pair = pair
        self.sample = sample
        self.given = given
        """Whether the user supplied the sample."""
        self.origin = origin
        """A trial on which the sides agreed, if this one is a variation of it."""
        self.reference = run_of(
            "reference", pair.reference, sample, unchanged(pair.reference.inputs), unchanged(pair.outputs)
        )
        self.candidate = run_of("candidate", pair.candidate, sample, pair.inputs, pair.outputs)

    @property
    def is_variation(self) -> bool:
        return self.origin is not None and not self.given

    @property
    def runs(self) -> tuple[Run, Run]:
        return self.reference, self.candidate

    def has_failed(self) -> bool:
        """Whether a side gives no answer."""
        return any(run.failure for run in self.runs)

    def other(self, run: Run) -> Run:
        return self.candidate if run.role == "reference" else self.reference

    @property
    def graph_runs(self) -> list[GraphRun]:
        return [run for run in self.runs if isinstance(run, GraphRun)]

    def run_both(self) -> None:
        """At the same time, since loading a model keeps only one core busy."""
        progress.say("running both sides")
        if self.reference.side is self.candidate.side:
            self.reference.outcome()
            return
        done: Future[object] = Future()

        def run_candidate() -> None:
            try:
                done.set_result(self.candidate.outcome())
            except Exception as error:
                done.set_exception(error)

        # A daemon, so that Ctrl-C does not wait for a side that hangs.
        Thread(target=run_candidate, daemon=True).start()
        self.reference.outcome()
        done.result()

    def of(self, pair: Pair) -> "Trial":
        """The same sample on other sides."""
        return Trial(pair, self.sample, given=self.given)

    def with_side(self, role: Role, side: Side, like: Run | None = None) -> "Trial":
        """The same sample with one side changed. The other keeps what it has run.

        The new side has the names of the one that it replaces, or those of `like`.
        """
        trial = copy.copy(self)
        named = like or getattr(self, role)
        setattr(trial, role, run_of(role, side, self.sample, named.inputs, named.names))
        trial.pair = replace(self.pair, reference=trial.reference.side, candidate=trial.candidate.side)
        return trial


def run_of(role: Role, side: Side, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> Run:
    kind = GraphRun if isinstance(side, OnnxSide) else ModuleRun if isinstance(side, ModuleSide) else Run
    return kind(role, side, sample, inputs, names)

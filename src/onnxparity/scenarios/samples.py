"""Tying two sides and their inputs together. The inputs come from the user, a recording, or the signature."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Literal

from onnxparity.errors import UsageError
from onnxparity.limits import MAX_HELD_BYTES, MAX_VERIFIED_BYTES
from onnxparity.noise.declared import quantized_nodes
from onnxparity.scenarios.bind import bind
from onnxparity.scenarios.generate import Hints, generate
from onnxparity.scenarios.load import load_samples
from onnxparity.scenarios.randomness import with_same_draws
from onnxparity.scenarios.roles import Roles
from onnxparity.scenarios.vary import Variations
from onnxparity.sides.base import Side
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.sides.pytorch.side import ModuleSide
from onnxparity.sides.recording import Recording
from onnxparity.tensors.values import Spec, Values
from onnxparity.trial import Pair, Trial, pair_inputs, pair_outputs, unchanged

_BYTES_OF_A_DICT = 1024
"""What holding a sample costs beside its arrays, so that very many tiny ones meet the limit too."""


@dataclass(frozen=True)
class Request:
    """What the user said about inputs and outputs."""

    inputs: object
    hints: Hints
    seed: int
    names: Mapping[str, str] = field(default_factory=dict)
    outputs: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise UsageError("the seed should be a whole number, zero or more")
        if self.inputs is not None and (self.hints.dims or self.hints.shapes):
            raise UsageError("--dim and --shape refine generated inputs, so they do not go with --inputs")


class Samples:
    def __init__(self, reference: Side, candidate: Side, request: Request, notes: list[str]) -> None:
        self.request = request
        self.notes = notes
        sides = (reference, candidate)
        self.recordings = [side for side in sides if isinstance(side, Recording)]
        self._modules = [side for side in sides if isinstance(side, ModuleSide)]
        declared = next((side.inputs for side in sides if not isinstance(side, ModuleSide | Recording)), {})
        self._head, self._rest = self._supplied(sides, declared)
        for module in self._modules:
            module.meet(declared, next(iter(self._head), None))
        self.pair = Pair(reference, candidate, {}, {})
        self._meet_recordings()
        self.pair = replace(self.pair, inputs=pair_inputs(reference, candidate, request.names, notes))
        request.hints.check(self.pair.wanted)
        self.roles = Roles()
        for side, names in ((reference, unchanged(reference.inputs)), (candidate, self.pair.inputs)):
            if isinstance(side, OnnxSide):
                self.roles.learn(side.graph, names)
        if self._modules:
            self._learn_outputs()
        self.pair = replace(
            self.pair, outputs=pair_outputs(reference, candidate, request.names, request.outputs, notes)
        )
        self.as_given = self.pair
        """The pair before `prepare`."""
        self.obstacle: str | None = None
        """Why the sides cannot be given the same random numbers."""
        self._recorded_trial: Trial | None = None
        self._held_bytes = 0
        self._limit = MAX_VERIFIED_BYTES

    def prepare(self) -> "Samples":
        """Make the sides comparable: spell out QOperator nodes that only one has, and give both the same draws."""
        pair = self.as_given
        quantized = [
            side
            for side in (pair.reference, pair.candidate)
            if isinstance(side, OnnxSide) and quantized_nodes(side.graph)
        ]
        if len(quantized) == 1 and not self.recordings:
            pair = pair.with_side(
                "reference" if quantized[0] is pair.reference else "candidate", quantized[0].in_qdq_form()
            )
        self.pair, self.obstacle = with_same_draws(pair, self.request.seed, self.notes)
        return self

    def hold(self, limit: int = MAX_HELD_BYTES) -> None:
        """Read on and keep the samples, up to `limit` bytes, so that they can be gone through again."""
        self._limit = max(limit, self._limit)
        while self._held_bytes < self._limit and next(self._unread(), None) is not None:
            pass

    def _unread(self) -> Iterator[Values]:
        for values in self._rest:
            if self._held_bytes < self._limit:
                self._head.append(values)
                self._held_bytes += sum(getattr(value, "nbytes", 0) for value in values.values()) + _BYTES_OF_A_DICT
            yield values

    def is_new(self, trial: Trial) -> bool:
        """Whether the trial's input may be none of the held samples."""
        return (
            trial.origin is not None
            or self._held_bytes >= self._limit
            or (self.source != "generated" and not trial.given)
        )

    def of(self, pair: Pair, seed: int | None = None) -> "Samples":
        """The held samples, for other sides."""
        other = copy.copy(self)
        other.request = replace(self.request, seed=self.request.seed if seed is None else seed)
        other.as_given, other.notes, other._rest = pair, list(self.notes), iter(())
        return other.prepare()

    def only(self, sample: Values) -> "Samples":
        """One sample in place of these, for the same sides."""
        other = copy.copy(self)
        other.request = replace(self.request, inputs=sample, hints=Hints())
        other.notes, other._head, other._rest = [], [sample], iter(())
        return other

    def paired_with(self, candidate: Side) -> Pair:
        """The reference with another candidate that has the same outputs."""
        reference = self.as_given.reference
        return Pair(reference, candidate, pair_inputs(reference, candidate, self.request.names, []), self.pair.outputs)

    @property
    def source(self) -> Literal["given", "generated", "recorded"]:
        return "given" if self.request.inputs is not None else "recorded" if self.recordings else "generated"

    def trials(self) -> Iterator[Trial]:
        if self.source == "generated":
            yield self._generated()
            return
        supplied = chain(list(self._head), self._unread())
        if self._recorded_trial:  # a recording cannot go back
            yield self._recorded_trial.of(self.pair)
            return
        yield self._remembered(Trial(self.pair, self.bound(next(supplied))))
        while all(recording.advance() for recording in self.recordings):
            recorded = (each.recorded_inputs for each in self.recordings if each.recorded_inputs)
            if (values := next(recorded if self.source == "recorded" else supplied, None)) is None:
                if self.recordings:
                    self.notes.append("There are more recorded outputs than inputs; the rest were not compared.")
                return
            yield self._remembered(Trial(self.pair, self.bound(values)))
        if next(supplied, None) is not None:
            self.notes.append("There are more inputs than recorded outputs; the rest were not compared.")

    def _remembered(self, trial: Trial) -> Trial:
        self._recorded_trial = trial if self.recordings else None
        return trial

    def variations(self, sample: Values) -> Variations:
        return Variations(sample, self.pair.wanted, self.roles, self.request.hints, self.request.seed)

    def _supplied(self, sides: tuple[Side, Side], declared: dict[str, Spec]) -> tuple[list[Values], Iterator[Values]]:
        """The first sample, which a module needs to see early, and the others."""
        if self.request.inputs is not None:
            rest = load_samples(self.request.inputs, declared)
            if not (head := list(islice(rest, 1))):
                raise UsageError("the inputs hold no sample")
            return head, rest
        for side, other in (sides, sides[::-1]):
            if isinstance(side, Recording):
                side.meet(other)
                if side.recorded_inputs or not other.inputs:
                    return [side.recorded_inputs], iter(())
        if self.recordings:
            raise UsageError(
                f"{self.recordings[0].name} does not hold the inputs that it was recorded on: pass them with --inputs"
            )
        if self._modules and not declared:
            raise UsageError("a module does not declare the shapes of its inputs: pass them with --inputs")
        return [], iter(())

    def _meet_recordings(self) -> None:
        for recording in self.recordings:
            recording.meet(self.pair.candidate if recording is self.pair.reference else self.pair.reference)

    def _learn_outputs(self) -> None:
        """A module's outputs are known only once it has run."""
        trial = self._generated() if self.source == "generated" else Trial(self.pair, self.bound(self._head[0]))
        for run in trial.runs:
            if isinstance(run, ModuleRun) and run.failure:
                advice = "" if trial.given else " that was generated; pass --inputs"
                raise UsageError(
                    f"{run.side.name} {run.failure.how} on the input{advice}:\n{run.failure.frames or run.failure}"
                )
        self._meet_recordings()
        reference, candidate = self.pair.reference, self.pair.candidate
        paired = pair_outputs(reference, candidate, self.request.names, (), [])
        for side, names in ((reference, paired), (candidate, {own: name for name, own in paired.items()})):
            if isinstance(side, ModuleSide):
                by_hand = {*self.request.names, *self.request.names.values()}
                side.name_outputs(
                    {own: name for own, name in names.items() if own.startswith("arr_") and own not in by_hand}
                )

    def bound(self, values: Values) -> Values:
        wanted = self.pair.wanted
        for module in self._modules:
            values = module.adopt(values)
        ours = {own: name for name, own in self.pair.inputs.items() if own not in wanted and name not in values}
        return bind({ours.get(name, name): value for name, value in values.items()}, wanted, self.notes)

    def _generated(self) -> Trial:
        """The first attempt that both sides accept; or else the first that the reference does; or else the first."""
        fallback = None
        for sample in generate(self.pair.wanted, self.roles, self.request.hints, self.request.seed):
            trial = Trial(self.pair, bind(sample, self.pair.wanted, self.notes), given=False)
            trial.run_both()
            errors = [run.failure for run in trial.runs]
            if not any(error and error.how == "raised" and not error.loading for error in errors):
                return trial
            if fallback is None or (fallback.reference.failure and not trial.reference.failure):
                fallback = trial
        assert fallback
        return fallback

"""Tying two sides and their inputs together. The inputs come from the user, a recording, or the signature."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Literal

from onnxparity.errors import UsageError
from onnxparity.inputs.bind import bind
from onnxparity.inputs.generate import Hints, generate
from onnxparity.inputs.load import load_samples
from onnxparity.inputs.roles import Roles
from onnxparity.inputs.vary import Variations
from onnxparity.jobs.randomness import with_same_draws
from onnxparity.limits import MAX_HELD_BYTES
from onnxparity.sides.base import Side
from onnxparity.sides.module import ModuleSide
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.recording import Recording
from onnxparity.tensors.values import Spec, Values
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.pair import Pair, pair_inputs, pair_outputs, unchanged
from onnxparity.trial.trial import Trial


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
        """The pair before `fix_draws`."""
        self.obstacle: str | None = None
        """Why the sides cannot be given the same random numbers."""

    def fix_draws(self) -> None:
        self.pair, self.obstacle = with_same_draws(self.as_given, self.request.seed, self.notes)

    def hold(self) -> None:
        """Keep the samples, as far as a limit, so that they can be gone through again."""
        size = 0
        while size < MAX_HELD_BYTES and (values := next(self._rest, None)) is not None:
            self._head.append(values)
            size += sum(getattr(value, "nbytes", 0) for value in values.values())

    def with_sides(self, reference: Side, candidate: Side, seed: int) -> "Samples":
        """The held samples for sides with the same outputs."""
        other = copy.copy(self)
        other.request, other.notes, other._rest = replace(self.request, seed=seed), list(self.notes), iter(())
        inputs = pair_inputs(reference, candidate, self.request.names, other.notes)
        other.pair = other.as_given = Pair(reference, candidate, inputs, self.pair.outputs)
        return other

    @property
    def source(self) -> Literal["given", "generated", "recorded"]:
        return "given" if self.request.inputs is not None else "recorded" if self.recordings else "generated"

    def trials(self) -> Iterator[Trial]:
        if self.source == "generated":
            yield self._generated()
            return
        supplied = chain(self._head, self._rest)
        yield Trial(self.pair, self.bound(next(supplied)))
        while all(recording.advance() for recording in self.recordings):
            recorded = (each.recorded_inputs for each in self.recordings if each.recorded_inputs)
            if (values := next(recorded if self.source == "recorded" else supplied, None)) is None:
                if self.recordings:
                    self.notes.append("There are more recorded outputs than inputs; the rest were not compared.")
                return
            yield Trial(self.pair, self.bound(values))
        if next(supplied, None) is not None:
            self.notes.append("There are more inputs than recorded outputs; the rest were not compared.")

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

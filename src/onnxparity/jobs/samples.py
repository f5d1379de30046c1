"""Where a job's inputs come from: the user, a recording, or the signature."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from onnxparity.errors import UsageError
from onnxparity.inputs.bind import bind
from onnxparity.inputs.generate import Hints, generate
from onnxparity.inputs.load import load_samples
from onnxparity.inputs.roles import Roles
from onnxparity.inputs.vary import Variations
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.recording import Recording
from onnxparity.tensors.values import Values
from onnxparity.trial.pair import Pair, unchanged
from onnxparity.trial.trial import Trial


@dataclass
class Samples:
    pair: Pair
    given: object
    hints: Hints
    seed: int
    notes: list[str]

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise UsageError("the seed should be a whole number, zero or more")
        if self.given is not None and (self.hints.dims or self.hints.shapes):
            raise UsageError("--dim and --shape refine generated inputs, so they do not go with --inputs")
        self.hints.check(self.pair.wanted)
        self.recordings = [side for side in (self.pair.reference, self.pair.candidate) if isinstance(side, Recording)]
        self.roles = Roles()
        for side, names in (
            (self.pair.reference, unchanged(self.pair.reference.inputs)),
            (self.pair.candidate, self.pair.inputs),
        ):
            if isinstance(side, OnnxSide):
                self.roles.learn(side.graph, names)

    @property
    def source(self) -> Literal["given", "generated", "recorded"]:
        return "given" if self.given is not None else "recorded" if self.recordings else "generated"

    def trials(self) -> Iterator[Trial]:
        if self.source == "generated":
            yield self._generated()
            return
        count = 0
        for count, values in enumerate(self._supplied(), 1):
            if count > 1 and not all(recording.advance() for recording in self.recordings):
                self.notes.append("There are more inputs than recorded outputs; the rest were not compared.")
                return
            yield Trial(self.pair, bind(self._under_reference_names(values), self.pair.wanted, self.notes))
        if not count:
            raise UsageError("the inputs hold no sample")

    def variations(self, sample: Values) -> Variations:
        return Variations(sample, self.pair.wanted, self.roles, self.hints, self.seed)

    def _supplied(self) -> Iterator[Values]:
        if self.given is not None:
            return load_samples(self.given, self.pair.wanted)
        recorded = max((recording.recorded_inputs for recording in self.recordings), key=len)
        if not recorded and self.pair.wanted:
            raise UsageError(
                f"{self.recordings[0].name} does not hold the inputs that it was recorded on: pass them with --inputs"
            )
        return iter([recorded])

    def _under_reference_names(self, values: Values) -> Values:
        ours = {
            own: name for name, own in self.pair.inputs.items() if own not in self.pair.wanted and name not in values
        }
        return {ours.get(name, name): value for name, value in values.items()}

    def _generated(self) -> Trial:
        """The first attempt that the reference accepts or, failing that, the first of all."""
        first = None
        for sample in generate(self.pair.wanted, self.roles, self.hints, self.seed):
            trial = Trial(self.pair, bind(sample, self.pair.wanted, self.notes), given=False)
            trial.run_both()
            failure = trial.reference.failure
            if failure is None or failure.loading or failure.how != "raised":
                return trial
            first = first or trial
        assert first
        return first

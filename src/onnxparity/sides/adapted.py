"""Another side, with its samples changed before it runs and its outputs after."""

from collections.abc import Callable

from onnxparity.findings import Role
from onnxparity.sides.base import Run, Side
from onnxparity.tensors.values import Values


class Adapted(Side):
    """Both changes go by the reference's names. `after` gets the outputs, and the sample."""

    def __init__(
        self, side: Side, before: Callable[[Values], Values] | None, after: Callable[[Values, Values], Values] | None
    ) -> None:
        self._side, self._before, self._after = side, before, after
        self.name, self.inputs, self.outputs, self.files = side.name, side.inputs, side.outputs, side.files
        self.is_recorded, self.is_source, self.narrow = side.is_recorded, side.is_source, side.narrow
        self.bits, self.states_precision, self.classifier = side.bits, side.states_precision, side.classifier

    def run(self, feeds: Values) -> Values:
        return self._side.run(feeds)

    def run_as(self, role: Role, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> Run:
        """Without `after`, the run is the side's own, so that its rounding can still be measured."""
        run = self._side.run_as(role, self._before(sample) if self._before else sample, inputs, names)
        if run.failure or not (after := self._after):
            return run

        def overlay(outputs: Values) -> Values:
            return after(outputs, sample)

        return Run(role, self, sample, inputs, names, run.feeds, overlay(run.outputs), overlay)

    def version(self) -> str | None:
        return self._side.version()

    def adopt(self, sample: Values) -> Values:
        return self._side.adopt(sample)

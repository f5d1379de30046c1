"""Another side, with its samples changed before it runs and its outputs after."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxparity.findings import Role
from onnxparity.sides.side import Run, Side
from onnxparity.tensors.values import Values


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Adapted(Side):
    """Both changes go by the reference's names."""

    side: Side
    of_sample: Callable[[Values], Values] | None
    of_outputs: Callable[[Values, Values], Values] | None
    """It gets the outputs, and the sample."""

    @classmethod
    def of(
        cls, side: Side, before: Callable[[Values], Values] | None, after: Callable[[Values, Values], Values] | None
    ) -> "Adapted":
        shared = ("name", "inputs", "outputs", "files", "precision", "program", "recording", "classifier")
        return cls(side=side, of_sample=before, of_outputs=after, **{name: getattr(side, name) for name in shared})

    def run(self, feeds: Values) -> Values:
        return self.side.run(feeds)

    def run_as(self, role: Role, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> Run:
        """Without `of_outputs`, the run is the side's own, so that its rounding can still be measured."""
        run = self.side.run_as(role, self.of_sample(sample) if self.of_sample else sample, inputs, names)
        if run.failure or not (after := self.of_outputs):
            return run

        def overlay(outputs: Values) -> Values:
            return after(outputs, sample)

        return Run(role, self, sample, inputs, names, run.feeds, overlay(run.outputs), overlay)

    def version(self) -> str | None:
        return self.side.version()

    def adopt(self, sample: Values) -> Values:
        return self.side.adopt(sample)

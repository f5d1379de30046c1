"""How far apart rounding may put the outputs of a trial."""

from functools import cached_property

from onnxparity.noise.allowance import Allowance
from onnxparity.noise.coarseness import (
    Coarseness,
    coarseness_rank,
    exported_precision,
    is_quantized_alone,
    narrower_type,
    quantized_nodes,
)
from onnxparity.noise.measure import measure
from onnxparity.sides.runtimes.ort import OnnxRuntime
from onnxparity.tensors.values import Values
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.run import GraphRun, Run
from onnxparity.trial.trial import Trial


class Ruler:
    """All its allowances are around the base's outputs."""

    def __init__(self, trial: Trial) -> None:
        working = sorted((run for run in trial.graph_runs if run.failure is None), key=_preference)
        whole = next((run for run in working if not run.glance.failures), None)
        self.base: Run = whole or next(iter(working), None) or next(run for run in trial.runs if run.failure is None)
        self.subject = trial.other(self.base)

    @cached_property
    def fine(self) -> Allowance:
        """At the base's own precision."""
        return self._measured(self.base, Coarseness())

    @cached_property
    def wide(self) -> Allowance:
        """With the rounding that only the subject declares."""
        base, subject = self.base, self.subject
        if isinstance(base, GraphRun) and isinstance(subject, ModuleRun):
            coarseness = Coarseness(
                subject.side.narrow or exported_precision(base.graph), quantized_nodes(base.graph) > 0
            )
            return self.fine if coarseness == Coarseness() else self.fine.joined(self._measured(base, coarseness))
        if not (isinstance(base, GraphRun) and isinstance(subject, GraphRun)):
            return self.fine
        narrow = narrower_type(subject.graph, than=base.graph)
        allowance = self._measured(base, Coarseness(narrow)) if narrow else self.fine
        if is_quantized_alone(subject.graph, base.graph) and subject.failure is None:
            return allowance.joined(self._measured(subject, Coarseness(quantized=True)))
        return allowance

    @cached_property
    def widest(self) -> Allowance:
        """With the subject's own rounding too, which cancellation in a rewritten region can make the larger."""
        if isinstance(self.subject, GraphRun) and self.subject.failure is None:
            own = self._measured(self.subject, Coarseness())
            return self.wide.joined(own) if own.measured else self.wide
        return self.wide

    @cached_property
    def is_beyond(self) -> bool:
        return not self.wide.admits(self.subject.outputs)

    def admits(self, outputs: Values) -> bool:
        return self.wide.admits(outputs) or self.widest.admits(outputs)

    def with_choices_free(self) -> Allowance:
        return self.wide.joined(self._measured(self.base, Coarseness(choices=True)))

    def _measured(self, run: Run, coarseness: Coarseness) -> Allowance:
        if not isinstance(run, GraphRun) or run.glance.failures:
            return Allowance.assumed(self.base.outputs)
        return measure(run.engine, run.graph, run.glance.values, coarseness).centred_on(self.base.outputs, run.names)


def _preference(run: GraphRun) -> tuple[object, ...]:
    """The finer graph; then the runtime that runs small graphs fastest; then the reference."""
    return coarseness_rank(run.graph), not isinstance(run.engine.runtime, OnnxRuntime), run.role != "reference"

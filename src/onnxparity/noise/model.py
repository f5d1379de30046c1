"""How far apart rounding may put the outputs of a trial."""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

from onnxparity.graph import Graph
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.declared import (
    FLOAT32_RANK,
    DeclaredPrecision,
    exported_precision,
    narrower_type,
    precision_rank,
    quantized_nodes,
)
from onnxparity.noise.measure import measure
from onnxparity.once import once
from onnxparity.sides.side import GraphRun, Run
from onnxparity.tensors.values import DType
from onnxparity.trial import Trial


def noise_model(trial: Trial) -> "NoiseModel":
    """Choose the side to measure on: one whose graph can be traced whole, if there is one."""
    working = sorted((run for run in trial.graph_runs if run.failure is None), key=_preference)
    whole = next((run for run in working if not run.trace().failures), None)
    base = whole or next(iter(working), None) or next(run for run in trial.runs if run.failure is None)
    return NoiseModel(base, trial.other(base))


def is_reduced(*runs: Run) -> bool:
    """Say whether one side declares a coarser precision than the other."""
    ranks = [precision_rank(run.fragments.graph) for run in runs if run.fragments]
    if len(ranks) == 2:
        return len(set(ranks)) > 1
    return any(run.side.bits or run.side.narrow for run in runs) or any(rank > FLOAT32_RANK for rank in ranks)


def _preference(run: GraphRun) -> tuple[object, ...]:
    """Rank a run for measuring: the finer graph, then the runtime that is quick on small graphs, then the reference."""
    return precision_rank(run.graph), not run.engine.is_quick_to_open, run.role != "reference"


@dataclass
class NoiseModel:
    """Ever wider allowances, all around the base's outputs. Each is measured when it is first asked for."""

    base: Run
    subject: Run

    @once
    def of_base(self) -> Allowance:
        """Measure the base's own rounding."""
        return self._measured(self.base, DeclaredPrecision())

    @once
    def declared(self) -> Allowance:
        """Measure the base's rounding, with the narrower types and the quantization that only the subject declares."""
        base, subject = self.base.fragments, self.subject.fragments
        if base and self.subject.side.precision:
            narrow = self.subject.side.narrow or exported_precision(base.graph)
            precision = DeclaredPrecision(narrow, quantized_nodes(base.graph) > 0, bits=self.subject.side.bits)
            own = self.of_base()
            return own if precision == DeclaredPrecision() else own.joined(self._measured(base, precision))
        if not (base and subject):
            return self.of_base()
        # A narrow type earns nothing for an output that does not pass through it.
        by_type: dict[DType | None, list[str]] = defaultdict(list)
        for name in base.names:
            by_type[narrower_type(_cone(subject, name), than=_cone(base, name))].append(name)
        parts = [self._measured(base, DeclaredPrecision(narrow), names) for narrow, names in by_type.items() if narrow]
        quantized = self.quantized_outputs() if subject is self.quantized_run() and subject.failure is None else []
        parts += [self._measured(subject, DeclaredPrecision(quantized=True))] if quantized else []
        # The quantized side's noise has that of its floats in it.
        parts += [self.of_base()] if set(by_type[None]).difference(quantized) else []
        return reduce(Allowance.joined, parts)

    @once
    def of_subject(self) -> Allowance:
        """Measure the subject's own rounding."""
        return self._measured(self.subject, DeclaredPrecision())

    @once
    def of_both(self) -> Allowance:
        """Join the declared rounding and the subject's own, which cancellation in a rewrite can make larger."""
        can_add = self.subject.failure is None and self.of_subject().measured
        return self.declared().joined(self.of_subject()) if can_add else self.declared()

    def with_shared_grids(self) -> Allowance:
        """Widen both sides' allowance by a step of each grid, though both declare it."""
        return self.of_both().joined(self._measured(self.base, DeclaredPrecision(quantized=True)))

    @once
    def quantized_run(self) -> GraphRun | None:
        """Find the side that is quantized where the other is not."""
        for run, other in ((self.subject.fragments, self.base), (self.base.fragments, self.subject)):
            is_float = (
                not quantized_nodes(other.fragments.graph)
                if other.fragments
                else other.side.precision and not other.side.bits
            )
            if run and is_float and quantized_nodes(run.graph):
                return run
        return None

    def quantized_outputs(self) -> list[str]:
        """List the outputs that pass through quantization which only one side has."""
        run = self.quantized_run()
        if run is None:
            return list(self.base.names) if self.base.side.bits or self.subject.side.bits else []
        return [name for name in run.names if quantized_nodes(_cone(run, name))]

    def is_reduced(self) -> bool:
        return is_reduced(self.base, self.subject)

    def _measured(self, side: Run, precision: DeclaredPrecision, names: list[str] | None = None) -> Allowance:
        if not (run := side.fragments) or run.trace().failures:
            return Allowance.assumed(self.base.outputs, self.subject.side.narrow or self.base.side.narrow)
        graph = run.graph if names is None else run.graph.cut(run.names[name] for name in names)
        is_plain = names is None and precision == DeclaredPrecision()
        measured = _own_rounding(run) if is_plain else measure(run.engine, graph, run.trace().values, precision)
        return measured.centred_on(self.base.outputs, run.names)


@once
def _own_rounding(run: GraphRun) -> Allowance:
    """Measure a run's rounding. The run keeps that, for each candidate that it is held against."""
    return measure(run.engine, run.graph, run.trace().values, DeclaredPrecision())


def _cone(run: GraphRun, output: str) -> Graph:
    """Cut out the part of the graph that one output depends on."""
    return run.graph.cut([run.names[output]]) if len(run.names) > 1 else run.graph

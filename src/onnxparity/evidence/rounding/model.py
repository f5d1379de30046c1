"""How far apart rounding may put the outputs of a trial."""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.measure import measure_rounding
from onnxparity.graph import Graph
from onnxparity.graph.precision import (
    FLOAT32_RANK,
    DeclaredPrecision,
    exported_precision,
    narrower_type,
    precision_rank,
    quantized_nodes,
)
from onnxparity.once import once
from onnxparity.sides.side import GraphRun, Run
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import DType


def noise_model(trial: Trial) -> "NoiseModel":
    """Choose the side to measure on: one whose graph can be traced whole, if there is one."""
    working = sorted((run for run in trial.graph_runs if run.failure is None), key=_preference)
    whole = next((run for run in working if not run.trace().failures), None)
    traced = whole or next(iter(working), None) or next(run for run in trial.runs if run.failure is None)
    return NoiseModel(traced, trial.other(traced))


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
    """Ever wider allowances, all around the traced side's outputs. Each is measured when it is first asked for.

    Rounding is measured on a graph. So if only one side is ONNX, that is `traced` here, though `localize` replays it.
    """

    traced: Run
    replayed: Run

    @once
    def of_traced(self) -> Allowance:
        """Measure the traced side's own rounding."""
        return self._measured(self.traced, DeclaredPrecision())

    @once
    def declared(self) -> Allowance:
        """Measure the traced side's rounding, with the narrower types and quantization that only the other declares."""
        traced, replayed = self.traced.fragments, self.replayed.fragments
        if traced and self.replayed.side.precision:
            narrow = self.replayed.side.narrow or exported_precision(traced.graph)
            precision = DeclaredPrecision(narrow, quantized_nodes(traced.graph) > 0, bits=self.replayed.side.bits)
            own = self.of_traced()
            return own if precision == DeclaredPrecision() else own.joined(self._measured(traced, precision))
        if not (traced and replayed):
            return self.of_traced()
        # A narrow type earns nothing for an output that does not pass through it.
        by_type: dict[DType | None, list[str]] = defaultdict(list)
        for name in traced.names:
            by_type[narrower_type(_cone(replayed, name), than=_cone(traced, name))].append(name)
        parts = [
            self._measured(traced, DeclaredPrecision(narrow), names) for narrow, names in by_type.items() if narrow
        ]
        quantized = self.quantized_outputs() if replayed is self.quantized_run() and replayed.failure is None else []
        parts += [self._measured(replayed, DeclaredPrecision(quantized=True))] if quantized else []
        # The quantized side's noise has that of its floats in it.
        parts += [self.of_traced()] if set(by_type[None]).difference(quantized) else []
        return reduce(Allowance.joined, parts)

    @once
    def of_replayed(self) -> Allowance:
        """Measure the replayed side's own rounding."""
        return self._measured(self.replayed, DeclaredPrecision())

    @once
    def of_both(self) -> Allowance:
        """Join the declared rounding and the replayed side's own, which cancellation in a rewrite can make larger."""
        can_add = self.replayed.failure is None and self.of_replayed().measured
        return self.declared().joined(self.of_replayed()) if can_add else self.declared()

    def with_shared_grids(self) -> Allowance:
        """Widen both sides' allowance by a step of each grid, though both declare it."""
        return self.of_both().joined(self._measured(self.traced, DeclaredPrecision(quantized=True)))

    @once
    def quantized_run(self) -> GraphRun | None:
        """Find the side that is quantized where the other is not."""
        for run, other in ((self.replayed.fragments, self.traced), (self.traced.fragments, self.replayed)):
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
            return list(self.traced.names) if self.traced.side.bits or self.replayed.side.bits else []
        return [name for name in run.names if quantized_nodes(_cone(run, name))]

    def is_reduced(self) -> bool:
        return is_reduced(self.traced, self.replayed)

    def _measured(self, side: Run, precision: DeclaredPrecision, names: list[str] | None = None) -> Allowance:
        if not (run := side.fragments) or run.trace().failures:
            return Allowance.assumed(self.traced.outputs, self.replayed.side.narrow or self.traced.side.narrow)
        graph = run.graph if names is None else run.graph.cut(run.names[name] for name in names)
        is_plain = names is None and precision == DeclaredPrecision()
        measured = (
            _own_rounding(run) if is_plain else measure_rounding(run.engine, graph, run.trace().values, precision)
        )
        return measured.centred_on(self.traced.outputs, run.names)


@once
def _own_rounding(run: GraphRun) -> Allowance:
    """Measure a run's rounding. The run keeps that, for each candidate that it is held against."""
    return measure_rounding(run.engine, run.graph, run.trace().values, DeclaredPrecision())


def _cone(run: GraphRun, output: str) -> Graph:
    """Cut out the part of the graph that one output depends on."""
    return run.graph.cut([run.names[output]]) if len(run.names) > 1 else run.graph

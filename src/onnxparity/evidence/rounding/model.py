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
    perturbed = whole or next(iter(working), None) or next(run for run in trial.runs if run.failure is None)
    return NoiseModel(perturbed, trial.other(perturbed))


def is_reduced(*runs: Run) -> bool:
    """Say whether one side declares a coarser precision than the other."""
    ranks = [precision_rank(run.onnx.graph) for run in runs if run.onnx]
    if len(ranks) == 2:
        return len(set(ranks)) > 1
    return any(run.side.bits or run.side.narrow for run in runs) or any(rank > FLOAT32_RANK for rank in ranks)


def _preference(run: GraphRun) -> tuple[object, ...]:
    """Rank a run for measuring: the finer graph, then the runtime that is quick on small graphs, then the reference."""
    return precision_rank(run.graph), not run.engine.is_ort_on_this_cpu, run.role != "reference"


@dataclass
class NoiseModel:
    """Ever wider allowances, all around one side's outputs. Each is measured when it is first asked for."""

    perturbed: Run
    """The side whose graph is perturbed."""
    opposite: Run

    @once
    def own(self) -> Allowance:
        """Measure the perturbed side's own rounding."""
        return self._measured(self.perturbed, DeclaredPrecision())

    @once
    def declared(self) -> Allowance:
        """Measure the perturbed side's rounding, with the narrow types and quantization that only the other has."""
        perturbed, opposite = self.perturbed.onnx, self.opposite.onnx
        if perturbed and self.opposite.side.precision:
            narrow = self.opposite.side.narrow or exported_precision(perturbed.graph)
            precision = DeclaredPrecision(narrow, quantized_nodes(perturbed.graph) > 0, bits=self.opposite.side.bits)
            own = self.own()
            return own if precision == DeclaredPrecision() else own.joined(self._measured(perturbed, precision))
        if not (perturbed and opposite):
            return self.own()
        # A narrow type earns nothing for an output that does not pass through it.
        by_type: dict[DType | None, list[str]] = defaultdict(list)
        for name in perturbed.names:
            by_type[narrower_type(_cone(opposite, name), than=_cone(perturbed, name))].append(name)
        parts = [
            self._measured(perturbed, DeclaredPrecision(narrow, sums_narrowly=opposite.graph.sums_in_float16), names)
            for narrow, names in by_type.items()
            if narrow
        ]
        quantized = self.quantized_outputs() if opposite is self.quantized_run() and opposite.failure is None else []
        parts += [self._measured(opposite, DeclaredPrecision(quantized=True))] if quantized else []
        # The quantized side's noise has that of its floats in it.
        parts += [self.own()] if set(by_type[None]).difference(quantized) else []
        return reduce(Allowance.joined, parts)

    @once
    def of_replayed(self) -> Allowance:
        """Measure the other side's own rounding."""
        return self._measured(self.opposite, DeclaredPrecision())

    @once
    def of_both(self) -> Allowance:
        """Join the declared rounding and the other side's own, which cancellation in a rewrite can make larger."""
        can_add = self.opposite.failure is None and self.of_replayed().measured
        return self.declared().joined(self.of_replayed()) if can_add else self.declared()

    def with_shared_grids(self) -> Allowance:
        """Widen both sides' allowance by a step of each grid, though both declare it."""
        return self.of_both().joined(self._measured(self.perturbed, DeclaredPrecision(quantized=True)))

    @once
    def quantized_run(self) -> GraphRun | None:
        """Find the side that is quantized where the other is not."""
        for run, other in ((self.opposite.onnx, self.perturbed), (self.perturbed.onnx, self.opposite)):
            is_float = (
                not quantized_nodes(other.onnx.graph) if other.onnx else other.side.precision and not other.side.bits
            )
            if run and is_float and quantized_nodes(run.graph):
                return run
        return None

    def quantized_outputs(self) -> list[str]:
        """List the outputs that pass through quantization which only one side has."""
        run = self.quantized_run()
        if run is None:
            return list(self.perturbed.names) if self.perturbed.side.bits or self.opposite.side.bits else []
        return [name for name in run.names if quantized_nodes(_cone(run, name))]

    def is_reduced(self) -> bool:
        return is_reduced(self.perturbed, self.opposite)

    def _measured(self, side: Run, precision: DeclaredPrecision, names: list[str] | None = None) -> Allowance:
        if not (run := side.onnx) or run.trace().failures:
            return Allowance.assumed(self.perturbed.outputs, self.opposite.side.narrow or self.perturbed.side.narrow)
        graph = run.graph if names is None else run.graph.cut(run.names[name] for name in names)
        is_plain = names is None and precision == DeclaredPrecision()
        measured = (
            _own_rounding(run) if is_plain else measure_rounding(run.engine, graph, run.trace().values, precision)
        )
        return measured.centred_on(self.perturbed.outputs, run.names)


@once
def _own_rounding(run: GraphRun) -> Allowance:
    """Measure a run's rounding. The run keeps that, for each candidate that it is held against."""
    return measure_rounding(run.engine, run.graph, run.trace().values, DeclaredPrecision())


def _cone(run: GraphRun, output: str) -> Graph:
    """Cut out the part of the graph that one output depends on."""
    return run.graph.cut([run.names[output]]) if len(run.names) > 1 else run.graph

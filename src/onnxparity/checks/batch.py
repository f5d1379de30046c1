"""Whether a row's answer depends on the other rows: alone, in a batch, in another order, beside other neighbours."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxparity import policy
from onnxparity.causes.finding import finding_at
from onnxparity.causes.located import OtherBatch
from onnxparity.checks.mixing import advice_for, first_mixing_node
from onnxparity.checks.rows import Rows, batch_axis_between
from onnxparity.errors import RunError
from onnxparity.findings import Coverage, Finding, Gap
from onnxparity.graph import ops
from onnxparity.graph.node import Node
from onnxparity.limits import MAX_CONCURRENT_REQUESTS
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.declared import DeclaredPrecision
from onnxparity.noise.distance import relative_error
from onnxparity.noise.measure import choices_of, measure
from onnxparity.sides.run import GraphRun, Run
from onnxparity.sides.serving.side import ServerSide
from onnxparity.tensors.values import Values, flatten, is_float
from onnxparity.trial import run_of
from onnxparity.wording import quoted

_ALONE = "alone"
_AT_ONCE = "in a request of its own, at the same time as others"
_SIZE = 3
_ROUNDS_AT_ONCE = 3

_Experiment = tuple[str, dict[int, int], Values, Values]
"""What was changed; where rows of the first batch now are; the inputs; and the outputs."""


@dataclass(frozen=True)
class Dependence:
    finding: Finding
    sample: Values
    """The batch that shows it."""
    headline: str


class BatchCheck:
    def __init__(self, run: Run, sample: Values, rows: Rows, others: Iterable[Values], notes: list[str]) -> None:
        """`others` are variations of the sample, of its shape, from which further rows are taken."""
        self._run = run
        self._fixed = sample
        self._rows = rows
        self._notes = notes
        name, axis = next(iter(rows.axes.items()))
        declared = run.side.inputs[run.inputs[name]].shape
        self._is_fixed_size = declared is not None and isinstance(declared[axis], int)
        limit = run.side.max_batch_size if isinstance(run.side, ServerSide) else 0
        self._size = rows.count(sample) if self._is_fixed_size else min(_SIZE, limit or _SIZE)
        candidates = rows.distinct([sample, *others], 2 * max(self._size, _SIZE))
        self._pool = [row for row in candidates if self._is_fixed_size or self._on([row]).failure is None]

    def _on(self, rows: list[Values]) -> Run:
        return self._like(self._run, rows)

    def _like(self, run: Run, rows: list[Values]) -> Run:
        return run_of(run.role, run.side, self._rows.joined(rows, self._fixed), run.inputs, run.names)

    def _taken(self, *indices: int) -> list[Values]:
        return [self._pool[index % len(self._pool)] for index in indices]

    def dependence(self, coverage: Coverage, seen_through: GraphRun | None) -> Dependence | None:
        """`seen_through` is a run whose graph may show the place: the side's own, or the file that a server serves."""
        size = self._size
        if len(self._pool) < 2 or size < 2:
            self._notes.append("Batch independence was not checked: no batch of two different rows could be made.")
            return None
        batch = self._on(self._taken(*range(size)))
        if batch.failure:
            self._notes.append(f"Batch independence was not checked: a batch of {size} {batch.failure.how}.")
            return None
        axes = self._output_axes(batch)
        if skipped := [name for name in flatten(batch.outputs) if name not in axes]:
            self._notes.append(f"Not checked for batch independence, having no batch axis: {quoted(skipped)}.")
        if not axes:
            return None
        coverage.checks.append("batch independence")
        allowance = self._allowance(batch).only(axes)
        found = None
        for how, places, sample, outputs in self._experiments(coverage):
            gap = self._worst_gap(allowance, axes, places, outputs, same_size=how not in (_ALONE, _AT_ONCE))
            found = found or (gap and (how, gap, OtherBatch(sample, gap.name, axes[gap.name], places)))
            if found and not isinstance(self._run.side, ServerSide):  # a server is still asked whether it merges
                break
        if not found:
            return None
        if not self._rows.is_certain:
            self._notes.append(
                "Rows mix along the first axis. If that is a batch axis, --batch-axis makes this a finding."
            )
            return None
        return self._described(*found, coverage, seen_through)

    def _output_axes(self, batch: Run) -> dict[str, int]:
        outputs = flatten(batch.outputs)
        if self._is_fixed_size:
            axis = next(iter(self._rows.axes.values()))
            return {name: axis for name, array in outputs.items() if array.shape[axis : axis + 1] == (self._size,)}
        alone = flatten(self._on(self._pool[:1]).outputs)
        axes = {
            name: batch_axis_between(outputs[name], alone[name], (self._size, 1)) for name in outputs if name in alone
        }
        return {name: axis for name, axis in axes.items() if axis is not None}

    def _allowance(self, batch: Run) -> Allowance:
        if not isinstance(batch, GraphRun) or batch.glance.failures:
            return Allowance.assumed(batch.outputs, getattr(batch.side, "narrow", None))
        measured = measure(batch.engine, batch.graph, batch.glance.values, DeclaredPrecision())
        # Rounding that another batch size brings can flip a choice or a quantizer, which the measure leaves out.
        can_jump = any(
            node.op in ops.QUANTIZED or choices_of(batch.graph, node, batch.glance.values) for node in batch.graph.nodes
        )
        return replace(measured.centred_on(batch.outputs, batch.names), measured=measured.measured and not can_jump)

    def _experiments(self, coverage: Coverage) -> Iterator[_Experiment]:
        size = self._size
        trials = [
            ("beside other neighbours", {0: 0}, self._taken(0, *range(size, 2 * size - 1))),
            ("in another order", {row: size - 1 - row for row in range(size)}, self._taken(*reversed(range(size)))),
        ]
        trials += [] if self._is_fixed_size else [(_ALONE, {row: 0}, self._taken(row)) for row in range(size)]
        for how, places, rows in trials:
            if (run := self._on(rows)).failure is None:
                yield how, places, self._rows.joined(rows, self._fixed), flatten(run.outputs)
        if isinstance(self._run.side, ServerSide) and not self._is_fixed_size:
            yield from self._at_once(self._run.side, coverage)

    def _at_once(self, server: ServerSide, coverage: Coverage) -> Iterator[_Experiment]:
        rows = [index % self._size for index in range(MAX_CONCURRENT_REQUESTS)]
        for _ in range(_ROUNDS_AT_ONCE):
            try:
                answers, merged = server.run_at_once([self._on(self._taken(row)).feeds for row in rows])
            except RunError as error:
                self._notes.append(f"Requests sent at once failed, though each works alone: {error}.")
                return
            coverage.merging = "unknown" if merged is None else "seen" if merged else "not seen"
            for row, answer in zip(rows, answers, strict=True):
                yield (
                    _AT_ONCE,
                    {row: 0},
                    self._rows.joined(self._taken(row), self._fixed),
                    flatten(self._run.compared(answer)),
                )
            if merged is not False:
                return

    def _worst_gap(
        self, allowance: Allowance, axes: dict[str, int], places: dict[int, int], outputs: Values, *, same_size: bool
    ) -> Gap | None:
        for name, axis in axes.items():
            expected = allowance.expected[name]
            if (
                name not in outputs
                or np.delete(outputs[name].shape, axis).tolist() != np.delete(expected.shape, axis).tolist()
            ):
                continue  # padded to the longest row, or of a size that depends on the data
            actual = expected.copy()
            np.moveaxis(actual, axis, 0)[list(places)] = np.moveaxis(outputs[name], axis, 0)[list(places.values())]
            (gap,) = allowance.only([name]).gaps({name: actual})
            # Another batch size may choose other kernels. If rounding was not measured, only a gross error counts.
            is_gross = (
                relative_error({name: expected}, {name: actual}) > policy.GROSS
                if is_float(expected.dtype)
                else gap.differing > policy.GROSS_SHARE * gap.size
            )
            if not gap.agrees and (same_size or is_gross or (allowance.measured and is_float(expected.dtype))):
                return gap
        return None

    def _described(
        self, how: str, gap: Gap, other: OtherBatch, coverage: Coverage, seen_through: GraphRun | None
    ) -> Dependence:
        amount = f"moves by up to {gap.max_error:.2g}" if gap.max_error else "changes"
        summary = f'A row\'s "{gap.name}" {amount} when the same row is run {how}.'
        node = self._mixing_node(seen_through, gap.name) if seen_through else None
        deed, fix = (
            advice_for(seen_through.graph, node)
            if seen_through and node
            else ("", "keep the rows apart; for an exported file, `onnxparity check` names the node")
        )
        if node:
            summary += f" {node} is the first node that mixes rows. {deed}".rstrip()
        finding = finding_at(
            "batch-dependence", summary, {seen_through.role: [node]} if seen_through and node else {}, fix
        )
        finding.at_fault, finding.gap, finding.other_batch = self._run.role, gap, other
        if coverage.merging == "seen":
            finding.details.append("The server merges requests, so one caller's data reaches another's answer.")
        sample = self._rows.joined(self._taken(*range(self._size)), self._fixed)
        return Dependence(finding, sample, "a row's answer depends on the other rows of its batch")

    def _mixing_node(self, run: GraphRun, output: str) -> Node | None:
        size = self._size
        batches = {
            "batch": self._taken(*range(size)),
            "first": self._taken(0),
            "other neighbours": self._taken(0, *range(size, 2 * size - 1)),
            "another first": self._taken(2 * size - 1, *range(1, size)),
        }
        runs = {key: self._like(run, rows) for key, rows in batches.items()}
        traces = {key: each.glance.values for key, each in runs.items() if isinstance(each, GraphRun)}
        return first_mixing_node(run.graph, run.names.get(output, output), traces, size)

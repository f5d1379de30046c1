"""Whether a row's answer depends on the other rows: alone, in a batch, in another order, beside other neighbours."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from onnxparity import policy
from onnxparity.causes.explanation import Explanation, OtherBatch
from onnxparity.causes.problem import Problem, has_a_server, has_no_finding, hypothesis, is_beyond_rounding
from onnxparity.causes.training_mode import EVAL_BEFORE_EXPORT
from onnxparity.errors import RunError
from onnxparity.evidence.examine import passes
from onnxparity.evidence.replay.mixing import Mixing, first_mixing_node, mixing_of
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.measure import choices_of, measure_rounding
from onnxparity.findings import Gap, Role, other_role
from onnxparity.graph import Node, ops
from onnxparity.graph.precision import DeclaredPrecision
from onnxparity.inputs.rows import Rows, batch_axis_between
from onnxparity.inputs.samples import Samples
from onnxparity.limits import MAX_CONCURRENT_REQUESTS
from onnxparity.options import BatchAxis
from onnxparity.report import headlines
from onnxparity.report.statement import NodeName, statement
from onnxparity.sides.parts import Batcher
from onnxparity.sides.side import GraphRun, Run
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import relative_error
from onnxparity.tensors.values import Values, flatten, is_float
from onnxparity.wording import quoted, sentences

_SIZE = 3
"""The smallest batch in which a row has a neighbour on each side, and reversing leaves one in place."""
_ROUNDS_AT_ONCE = 3
"""Whether requests meet in a server's queue is partly luck."""

Batching = Literal["neighbours", "order", "alone", "at once"]
_Experiment = tuple[Batching, dict[int, int], Values, Values]
"""What was changed; where rows of the first batch now are; the inputs; and the outputs."""


@hypothesis("batch-dependence", has_a_server, has_no_finding, is_beyond_rounding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """Explain a server that differs from the other side in a batch, and not on one row at a time."""
    trial, samples = problem.trial, problem.samples
    servers = [run for run in trial.runs if run.side.batcher]
    if not (samples and _rows_agree_alone(problem)):
        return found
    mixing = next(filter(None, (batch_dependence(samples, trial, run) for run in servers)), None)
    if mixing and mixing.at_fault != "unknown":
        mixing.details.append(rows_agree_alone(other_role(mixing.at_fault)))
    return [mixing] if mixing else []


def _rows_agree_alone(problem: Problem) -> bool:
    trial = problem.trial
    if not (rows := Rows.of(trial.pair.wanted, trial.sample, None)) or rows.count(trial.sample) < 2:
        return False
    singles = (rows.joined([row], trial.sample) for row in rows.distinct([trial.sample], 8))
    trials = (trial.pair.run(each, given=trial.given) for each in singles)
    return all(passes(each, problem.tolerance) for each in trials)


def batch_dependence(samples: Samples, trial: Trial, run: Run, chosen: BatchAxis = None) -> Explanation | None:
    """Test one side of a trial for rows that mix. A note says if that cannot be done."""
    specs = {name: run.side.inputs[own] for name, own in run.inputs.items()}
    if run.onnx and run.onnx.side.path is None:
        samples.notes.append(FIXED_DRAWS)
    elif rows := Rows.of(specs, trial.sample, chosen) or Rows.of(trial.pair.wanted, trial.sample, chosen):
        return _BatchCheck(samples, trial, run, rows).run()
    elif any(spec.shape is None or not all(isinstance(dim, int) for dim in spec.shape) for spec in specs.values()):
        samples.notes.append(NO_BATCH_AXIS)
    return None


class _BatchCheck:
    def __init__(self, samples: Samples, trial: Trial, run: Run, rows: Rows) -> None:
        self._trial, self._run, self._rows = trial, run, rows
        self._notes, self._coverage = samples.notes, samples.coverage
        name, axis = next(iter(rows.axes.items()))
        declared = run.side.inputs[run.inputs[name]].shape
        self._is_fixed_size = declared is not None and isinstance(declared[axis], int)
        limit = run.side.batcher.max_batch_size if run.side.batcher else 0
        self._size = rows.count(trial.sample) if self._is_fixed_size else min(_SIZE, limit or _SIZE)
        others = samples.variations(trial.sample).other_rows()
        self._pool = rows.distinct([trial.sample, *others], 2 * max(self._size, _SIZE))
        """Different rows to make batches of."""

    def _on(self, rows: list[Values], run: Run | None = None) -> Run:
        return (run or self._run).rerun(self._rows.joined(rows, self._trial.sample))

    def _taken(self, *indices: int) -> list[Values]:
        return [self._pool[index % len(self._pool)] for index in indices]

    def run(self) -> Explanation | None:
        """Run a batch, and then the same rows in other company."""
        self._pool = [row for row in self._pool if self._is_fixed_size or self._on([row]).failure is None]
        if len(self._pool) < 2 or self._size < 2:
            self._notes.append(NO_TWO_ROWS)
            return None
        batch = self._on(self._taken(*range(self._size)))
        if batch.failure:
            self._notes.append(batch_fails(self._size, batch.failure.how))
            return None
        axes = self._output_axes(batch)
        if skipped := [name for name in flatten(batch.outputs) if name not in axes]:
            self._notes.append(unbatched_outputs(skipped))
        if not axes:
            return None
        self._coverage.checks.append("batch independence")
        allowance, found = _allowance(batch).only(axes), None
        for how, places, sample, outputs in self._experiments():
            gap = self._worst_gap(allowance, axes, places, outputs, same_size=how in ("neighbours", "order"))
            found = found or (gap and (how, gap, OtherBatch(sample, gap.name, axes[gap.name], places)))
            if found and not self._run.side.batcher:  # a server is still asked whether it merges
                break
        if found and not self._rows.is_certain:
            self._notes.append(MAYBE_A_BATCH)
        return self._explanation(batch.sample, *found) if found and self._rows.is_certain else None

    def _output_axes(self, batch: Run) -> dict[str, int]:
        outputs = flatten(batch.outputs)
        if self._is_fixed_size:
            axis = next(iter(self._rows.axes.values()))
            return {name: axis for name, array in outputs.items() if array.shape[axis : axis + 1] == (self._size,)}
        alone = flatten(self._on(self._pool[:1]).outputs)
        shared = [name for name in outputs if name in alone]
        axes = {name: batch_axis_between(outputs[name], alone[name], (self._size, 1)) for name in shared}
        return {name: axis for name, axis in axes.items() if axis is not None}

    def _experiments(self) -> Iterator[_Experiment]:
        size = self._size
        batches: list[tuple[Batching, dict[int, int], list[Values]]] = [
            ("neighbours", {0: 0}, self._taken(0, *range(size, 2 * size - 1))),
            ("order", {row: size - 1 - row for row in range(size)}, self._taken(*reversed(range(size)))),
        ]
        batches += [] if self._is_fixed_size else [("alone", {row: 0}, self._taken(row)) for row in range(size)]
        for how, places, rows in batches:
            if (run := self._on(rows)).failure is None:
                yield how, places, run.sample, flatten(run.outputs)
        if self._run.side.batcher and not self._is_fixed_size:
            yield from self._at_once(self._run.side.batcher)

    def _at_once(self, server: Batcher) -> Iterator[_Experiment]:
        alone = [self._on(self._taken(row)) for row in range(self._size)]
        rows = [index % self._size for index in range(MAX_CONCURRENT_REQUESTS)]
        for _ in range(_ROUNDS_AT_ONCE):
            try:
                answers, merged = server.run_at_once([alone[row].feeds for row in rows])
            except RunError as error:
                self._notes.append(concurrent_requests_fail(error))
                return
            self._coverage.merging = "unknown" if merged is None else "seen" if merged else "not seen"
            for row, answer in zip(rows, answers, strict=True):
                yield "at once", {row: 0}, alone[row].sample, flatten(self._run.compared(answer))
            if merged is not False:
                return

    def _worst_gap(
        self, allowance: Allowance, axes: dict[str, int], places: dict[int, int], outputs: Values, *, same_size: bool
    ) -> Gap | None:
        for name, axis in axes.items():
            expected = allowance.expected[name]
            shapes = [
                np.delete(each.shape, axis).tolist() for each in (expected, outputs.get(name)) if each is not None
            ]
            if shapes[1:] != shapes[:1]:
                continue  # padded to the longest row, or of a size that depends on the data
            actual = expected.copy()
            np.moveaxis(actual, axis, 0)[list(places)] = np.moveaxis(outputs[name], axis, 0)[list(places.values())]
            (gap,) = allowance.only([name]).gaps({name: actual})
            # Another batch size may choose other kernels. If rounding was not measured, only a gross error counts.
            if is_float(expected.dtype):
                is_gross = relative_error({name: expected}, {name: actual}) > policy.GROSS
            else:
                is_gross = gap.differing > policy.GROSS_SHARE * gap.size
            if not gap.agrees and (same_size or is_gross or (allowance.measured and is_float(expected.dtype))):
                return gap
        return None

    def _explanation(self, sample: Values, how: Batching, gap: Gap, other: OtherBatch) -> Explanation:
        # The place shows in the side's own graph, or in the file that a server serves.
        graph_run = self._run.onnx or next(iter(self._trial.graph_runs), None)
        node = self._mixing_node(graph_run, gap.name) if graph_run else None
        mixing = mixing_of(graph_run.graph, node) if graph_run and node else None
        return Explanation(
            "batch-dependence",
            rows_mix(gap.name, gap.max_error, how, node, mixing),
            unmix(node.op, mixing) if node else KEEP_ROWS_APART,
            {graph_run.role: [node]} if graph_run and node else {},
            self._run.role,
            details=[SERVER_MERGES] if self._coverage.merging == "seen" else [],
            gap=gap,
            headline=headlines.DEPENDS_ON_ROWS,
            trigger=("a batch of different rows", self._trial.pair.run(sample, given=False)),
            other_batch=other,
        )

    def _mixing_node(self, run: GraphRun, output: str) -> Node | None:
        size = self._size
        batches = {
            "batch": self._taken(*range(size)),
            "first": self._taken(0),
            "other neighbours": self._taken(0, *range(size, 2 * size - 1)),
            "another first": self._taken(2 * size - 1, *range(1, size)),
        }
        runs = {key: self._on(rows, run).onnx for key, rows in batches.items()}
        traces = {key: each.trace().values for key, each in runs.items() if each}
        return first_mixing_node(run.graph, run.names.get(output, output), traces, size)


def _allowance(batch: Run) -> Allowance:
    if not (run := batch.onnx) or run.trace().failures:
        return Allowance.assumed(batch.outputs, batch.side.narrow)
    graph, values = run.graph, run.trace().values
    measured = measure_rounding(run.engine, graph, values, DeclaredPrecision())
    # Rounding that another batch size brings can flip a choice or a quantizer, which the measure leaves out.
    can_jump = any(node.op in ops.QUANTIZED or choices_of(graph, node, values) for node in graph.nodes)
    return replace(measured.centred_on(run.outputs, run.names), measured=measured.measured and not can_jump)


# What the report says

_BATCHINGS: dict[Batching, str] = {
    "neighbours": "beside other neighbours",
    "order": "in another order",
    "alone": "alone",
    "at once": "in a request of its own, at the same time as others",
}
_MIXINGS: dict[Mixing | None, str] = {
    "time": "It reads the batch axis as time.",
    "training": "It is in training mode, and uses the batch's statistics.",
    "scale": "It takes one scale from the whole batch.",
    "axes": "Its axes include the batch axis.",
    "layout": "It moves elements from one row to another.",
}
KEEP_ROWS_APART = "keep the rows apart; for an exported file, `onnxparity check` names the node"
SERVER_MERGES = "The server merges requests, so one caller's data reaches another's answer."
FIXED_DRAWS = "Batch independence was not checked, as the fixed draws would not move with their rows."
NO_BATCH_AXIS = "Batch independence was not checked, as no axis is named as a batch: --batch-axis names one."
NO_TWO_ROWS = "Batch independence was not checked: no batch of two different rows could be made."
MAYBE_A_BATCH = "Rows mix along the first axis. If that is a batch axis, --batch-axis makes this a finding."


@statement
def rows_mix(
    output: str, error: float | None, batching: Batching, node: "NodeName | None", mixing: Mixing | None
) -> str:
    amount = f"moves by up to {error:.2g}" if error else "changes"
    moved = f'A row\'s "{output}" {amount} when the same row is run {_BATCHINGS[batching]}.'
    return sentences(moved, f"{node} is the first node that mixes rows." if node else None, _MIXINGS.get(mixing))


def unmix(op: str, mixing: Mixing | None) -> str:
    return {
        "time": f"build the {op} with batch_first=True, or transpose its input to (time, batch, features)",
        "training": EVAL_BEFORE_EXPORT,
        "scale": "quantize statically, or serve the model one row at a time",
        "axes": "give it axes that leave the batch axis out",
        "layout": "transpose where the code reshapes, or keep the batch axis whole",
        None: "keep the batch axis apart in this node; for attention, check batch_first",
    }[mixing]


def rows_agree_alone(other: Role) -> str:
    return f"One row at a time, it agrees with the {other}."


def batch_fails(size: int, how: str) -> str:
    return f"Batch independence was not checked: a batch of {size} {how}."


def unbatched_outputs(names: Iterable[str]) -> str:
    return f"Not checked for batch independence, having no batch axis: {quoted(names)}."


def concurrent_requests_fail(error: Exception) -> str:
    return f"Requests sent at once failed, though each works alone: {error}."

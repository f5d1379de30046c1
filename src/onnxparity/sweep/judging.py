"""One item, judged wherever it was sent. The outcome depends on the item alone, and not on what ran there before."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.tolerance import Tolerance
from onnxparity.diagnose.validity import diagnose_invalid, violation_of
from onnxparity.errors import UsageError
from onnxparity.explain.located import plain
from onnxparity.findings import Finding, Role, Row, largest_error
from onnxparity.inputs.generate import Hints
from onnxparity.jobs.compare import compare
from onnxparity.jobs.inquiry import Inquiry, says_something, summary_of
from onnxparity.jobs.samples import Request, Samples
from onnxparity.noise.distance import identical, relative_error
from onnxparity.search import Depth, is_explained_by
from onnxparity.sides.opening import open_sides
from onnxparity.sides.process import stop_idle_workers
from onnxparity.sides.serving.address import Access
from onnxparity.sides.workspace import Workspace
from onnxparity.sweep.items import Item
from onnxparity.tensors.values import Values
from onnxparity.trial.trial import Trial


@dataclass(frozen=True)
class Settings:
    """The options of `compare` that decide a verdict."""

    outputs: Sequence[str]
    map: Mapping[str, str]
    search: Depth
    seed: int
    atol: float | None
    rtol: float | None


@dataclass(frozen=True)
class Plan:
    run: str
    """Unique to one run of the command."""
    settings: Settings
    trust: bool
    headers: Mapping[str, str]
    ca_cert: Path | None
    timeout: float
    memory: int


def judge_pair(plan: Plan, item: Item) -> Row:
    try:
        result = compare(
            *item.sides,
            item.inputs,
            **vars(plan.settings),
            trust=plan.trust,
            headers=plan.headers,
            ca_cert=plan.ca_cert,
            timeout=plan.timeout,
            memory=plan.memory,
        )
    except UsageError as error:
        return Row(verdict="error", summary=str(error))
    worst = largest_error(result.outputs) if result.outputs else math.inf
    return Row(verdict=result.verdict, summary=result.summary, error=_number(worst), findings=_stored(result.findings))


def judge_sample(plan: Plan, item: Item, cleared: float) -> Row:
    """`cleared` is the largest error that a diagnosis of an earlier sample has put down to rounding."""
    if not isinstance(item.inputs, dict):
        return Row(verdict="error", summary=str(item.inputs))
    bench = _take(plan.run) or _Bench(plan, item.sides)
    try:
        return bench.row(item.inputs, cleared)
    except UsageError as error:
        return Row(verdict="error", summary=str(error))
    finally:
        with _lock:
            _idle.append(bench)


_idle: list["_Bench"] = []
"""Sides stay open between samples. A Dask worker has several threads, each of which needs its own."""
_lock = threading.Lock()


def _take(run: str) -> "_Bench | None":
    with _lock:
        if own := [bench for bench in _idle if bench.plan.run == run]:
            _idle.remove(own[-1])
            return own[-1]
    release()  # those of a sweep that was killed
    return None


def release() -> None:
    with _lock:
        while _idle:
            _idle.pop().workspace.close()
    stop_idle_workers()


class _Bench:
    def __init__(self, plan: Plan, sides: tuple[str, str]) -> None:
        self.plan = plan
        with ExitStack() as on_failure:
            self.workspace = on_failure.enter_context(Workspace(plan.timeout, plan.memory))
            self._sides = open_sides(
                self.workspace, *sides, trust=plan.trust, access=Access(plan.headers, plan.ca_cert)
            )
            for side in self._sides:
                side.version()  # a runtime that is missing ends the sweep, and is no result about a sample
            on_failure.pop_all()
        roles: tuple[Role, Role] = ("reference", "candidate")
        self._violations = {
            role: found for role, side in zip(roles, self._sides, strict=True) if (found := violation_of(side))
        }
        self._inquiry: Inquiry | None = None

    def row(self, sample: Values, cleared: float) -> Row:
        if self._violations:
            return _row(diagnose_invalid(None, self._violations), math.inf)
        inquiry = self._inquiry = self._inquiry or self._opened(sample)
        if obstacle := inquiry.samples.obstacle:
            return Row(verdict="inconclusive", summary=obstacle)
        trial = Trial(inquiry.samples.pair, inquiry.samples.bound(sample))
        trial.run_both()
        if any(run.failure for run in trial.runs):
            return _row(inquiry.judge(trial), math.inf)
        expected, actual = trial.reference.outputs, trial.candidate.outputs
        if identical(expected, actual):
            if not says_something(expected):
                return Row(verdict="inconclusive", summary="every output is empty or all NaN")
            return Row(verdict="identical", summary="the same bits", error=0)
        error = relative_error(expected, actual)
        if not inquiry.tolerance and is_explained_by(error, cleared):
            return Row(
                verdict="equivalent", summary="off by no more than rounding explains on earlier samples", error=error
            )
        return _row(inquiry.judge(trial), error)

    def _opened(self, sample: Values) -> Inquiry:
        settings = self.plan.settings
        request = Request(sample, Hints(), settings.seed, settings.map, settings.outputs)
        return Inquiry(
            Samples(self._sides[0], self._sides[1], request, []),
            "none",
            None,
            Tolerance.of(settings.atol, settings.rtol),
        )


def _row(diagnosis: Diagnosis, error: float) -> Row:
    summary = summary_of(diagnosis)
    return Row(
        verdict=diagnosis.verdict,
        summary=summary,
        error=_number(error),
        diagnosed=True,
        findings=_stored(diagnosis.findings),
    )


def _stored(findings: list[Finding]) -> list[Finding]:
    return [replace(plain(finding), picture=None) for finding in findings]


def _number(error: float) -> float | None:
    return error if math.isfinite(error) else None

"""One item, judged wherever it was sent. Its verdict and findings depend on the item alone."""

import math
import threading
from contextlib import ExitStack
from dataclasses import dataclass, replace

from onnxparity.errors import NoRoomError, UsageError
from onnxparity.findings import Finding, Row, largest_error
from onnxparity.jobs.compare import compare
from onnxparity.noise.distance import relative_error
from onnxparity.options import Options
from onnxparity.pipeline.comparison import Comparison
from onnxparity.pipeline.plan import Plan
from onnxparity.quality.criteria import Criteria
from onnxparity.scenarios.samples import Request, Samples, pair_up
from onnxparity.sides.opening import open_sides
from onnxparity.sides.process import stop_idle_workers
from onnxparity.sides.serving.address import Access
from onnxparity.sides.workspace import Workspace
from onnxparity.sweep.items import Item
from onnxparity.sweep.known import KnownFindings
from onnxparity.tensors.values import Values
from onnxparity.verdict.tolerance import Tolerance


@dataclass(frozen=True)
class Settings:
    run: str
    """Unique to one run of the command."""
    options: Options
    reuses_findings: bool = True


def judge_pair(settings: Settings, item: Item) -> Row:
    try:
        result = compare(*item.sides, item.inputs, **settings.options.keywords("compare"))
    except NoRoomError:
        raise
    except UsageError as error:
        return Row(verdict="error", summary=str(error))
    worst = largest_error(result.outputs) if result.outputs else math.inf
    findings = _stored(result.findings)
    return Row(verdict=result.verdict, summary=result.summary, error=_number(worst), findings=findings, signals={})


def judge_sample(settings: Settings, item: Item) -> Row:
    if not isinstance(item.inputs, dict):
        return Row(verdict="error", summary=str(item.inputs))
    bench = _take(settings.run) or _Bench(settings, item.sides)
    try:
        return bench.row(item.inputs, reuses_findings=settings.reuses_findings)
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
        if own := [bench for bench in _idle if bench.settings.run == run]:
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
    def __init__(self, settings: Settings, sides: tuple[str, str]) -> None:
        self.settings, options = settings, settings.options
        with ExitStack() as on_failure:
            self.workspace = on_failure.enter_context(Workspace(options.timeout, options.memory))
            access = Access.of(options.headers, options.ca_cert)
            self._sides = open_sides(self.workspace, *sides, trust=options.trust, access=access)
            for side in self._sides:
                side.version()  # a runtime that is missing ends the sweep, and is no result about a sample
            on_failure.pop_all()
        self._samples: Samples | None = None
        self._criteria, self._known = Criteria.of(options), KnownFindings()

    def row(self, sample: Values, *, reuses_findings: bool) -> Row:
        options = replace(self.settings.options, preprocess=None)  # which the sample has been through
        if self._samples is None:
            self._samples = pair_up(self._sides[0], self._sides[1], Request.of(sample, options))
        plan = Plan("none", tolerance=Tolerance.of(options.atol, options.rtol), criteria=self._criteria)
        plan = replace(plan, is_one_of_many=True, diagnosis_time=options.diagnosis_time)
        # A tolerance or a requirement has its own way to fail a sample, which a fix says nothing about.
        can_reuse = reuses_findings and not (plan.tolerance or self._criteria.requirements)
        one = Comparison(self._samples.only(sample), plan)
        trials = one.start()
        known = self._known.diagnose(one.first) if can_reuse else None
        diagnosis = known or one.run(started=trials)
        if not known:
            one.verify(diagnosis)
        if not known and can_reuse and self._known.learn(self._samples.pair, diagnosis):
            # The first such row reads like the later ones, so that the rows do not depend on which came first.
            known = self._known.diagnose(one.first)
            diagnosis = known or diagnosis
        one.measure_the_rest()
        trial = one.first
        error = math.inf if trial.has_failed() else relative_error(trial.reference.outputs, trial.candidate.outputs)
        return Row(
            verdict=diagnosis.verdict,
            summary="the same bits" if diagnosis.verdict == "identical" else diagnosis.summary(),
            error=_number(error),
            diagnosed=known is None,
            findings=_stored([each.finding() for each in diagnosis.explanations]),
            signals=one.pooled,
            is_set_aside=bool(one.coverage.set_aside),
            measured=one.measured,
        )


def _stored(findings: list[Finding]) -> list[Finding]:
    return [replace(finding, picture=None) for finding in findings]


def _number(error: float) -> float | None:
    return error if math.isfinite(error) else None

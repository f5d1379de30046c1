"""One item, judged wherever it was sent. Its verdict and findings depend on the item alone."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from onnxparity.causes.preprocessing.own import own_preprocessing
from onnxparity.causes.problem import Diagnosis
from onnxparity.commands.compare import compare
from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.commands.pipeline.plan import Plan
from onnxparity.commands.sweep.items import Item, paired_for_a_sweep
from onnxparity.commands.sweep.journal import Outcome, Sums
from onnxparity.commands.sweep.known import KnownFindings
from onnxparity.errors import NoRoomError, UsageError
from onnxparity.evidence.metrics.measuring import MOST_COLUMNS, Measurement
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.evidence.signal_to_noise import Baseline, measured_baseline
from onnxparity.findings import Finding, Row, largest_error
from onnxparity.inputs.samples import Request, Samples, pair_up
from onnxparity.options import Options
from onnxparity.policy import FEW_ROWS
from onnxparity.sides.opening import open_sides
from onnxparity.sides.trial import is_either_reduced
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.distance import relative_error
from onnxparity.workers.process import stop_idle_workers


@dataclass(frozen=True)
class Settings:
    run: str
    """Unique to one run of the command."""
    options: Options
    reuses_findings: bool = True


def judge_pair(settings: Settings, item: Item) -> Outcome:
    try:
        result = compare(*item.sides, item.inputs, **settings.options.keywords("compare"))
    except NoRoomError:
        raise
    except UsageError as error:
        return Row(verdict="error", summary=str(error)), None
    worst = largest_error(result.outputs) if result.outputs else math.inf
    findings = _stored(result.findings)
    return Row(verdict=result.verdict, summary=result.summary, error=_number(worst), findings=findings), None


def judge_sample(settings: Settings, item: Item) -> Outcome:
    if not isinstance(item.inputs, dict):
        return Row(verdict="error", summary=str(item.inputs)), None
    with _bench(settings, item.sides) as bench:
        try:
            return bench.row(item, reuses_findings=settings.reuses_findings)
        except UsageError as error:
            return Row(verdict="error", summary=str(error)), None


def measure_baseline(settings: Settings, items: list[Item], baseline: Baseline) -> list[Measurement]:
    """Make an experiment that all the samples together call for, on a few of them."""
    with _bench(settings, items[0].sides) as bench:
        trials = [next(bench.samples(item).trials()) for item in items if isinstance(item.inputs, dict)]
        return measured_baseline(baseline, [each for each in trials if not each.has_failed()], bench.scoring)


@contextmanager
def _bench(settings: Settings, sides: tuple[str, str]) -> Iterator["_Bench"]:
    bench = _take(settings.run) or _Bench(settings, sides)
    try:
        yield bench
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
            self._sides = open_sides(self.workspace, *sides, trust=options.trust, access=options.access)
            for side in self._sides:
                side.version()  # a runtime that is missing ends the sweep, and is no result about a sample
            on_failure.pop_all()
        self._samples: Samples | None = None
        self.scoring, self._known = Scoring.of(options), KnownFindings()

    def samples(self, item: Item) -> Samples:
        assert isinstance(item.inputs, dict)
        if self._samples is None and item.source:
            self._samples = paired_for_a_sweep(self._sides, item.source, self.settings.options)
        elif self._samples is None:
            options = replace(self.settings.options, preprocess=None)  # which the sample has been through
            request = replace(Request.of(item.inputs, options), key=item.key)
            self._samples = pair_up(self._sides[0], self._sides[1], request)
        return self._samples.only(item.inputs, item.key)

    def _misread(self, item: Item, one: Comparison) -> Diagnosis | None:
        """With the first sample, have each side's own folder read all the texts or sounds."""
        samples = self._samples
        if not (samples and item.source and item.key and item.key[0] == 0 and all(samples.language.own_folders)):
            return None
        return next(one.checked("same preprocessing", [own_preprocessing(samples)]), None)

    def row(self, item: Item, *, reuses_findings: bool) -> Outcome:
        options = self.settings.options
        plan = Plan("none", tolerance=Tolerance.of(options.atol, options.rtol), scoring=self.scoring)
        plan = replace(plan, is_one_of_many=True, diagnosis_time=options.diagnosis_time, float16=options.float16)
        plan = plan.fitted_to(samples := self.samples(item), options)
        if plan.decoder:
            raise UsageError("in a sweep, --steps is for prompts: `compare` decodes arrays")
        # A tolerance, a requirement or a later step has its own way to fail a sample, which a fix says nothing about.
        can_reuse = reuses_findings and not (plan.tolerance or self.scoring.requirements or plan.generator)
        one = Comparison(samples, plan)
        trials = one.start()
        known = self._known.diagnose(one.first) if can_reuse else None
        diagnosis = known or self._misread(item, one) or one.run(started=trials)
        if not known:
            one.verify(diagnosis)
        if not known and can_reuse and self._known.learn(one.samples.pair, diagnosis):
            # The first such row reads like the later ones, so that the rows do not depend on which came first.
            known = self._known.diagnose(one.first)
            diagnosis = known or diagnosis
        trial = one.first
        error = math.inf if trial.has_failed() else relative_error(trial.reference.outputs, trial.candidate.outputs)
        sums = _sums(one) if one.measures_quality or diagnosis.agrees else None
        row = Row(
            verdict=diagnosis.verdict,
            summary="the same bits" if diagnosis.verdict == "identical" else diagnosis.summary(),
            error=_number(error),
            diagnosed=known is None,
            findings=_stored([each.finding() for each in diagnosis.explanations]),
            is_set_aside=any(each.reason == "empty" for each in one.coverage.set_aside),
        )
        return (sums.told_in(row) if sums else row), sums


def _sums(one: Comparison) -> Sums | None:
    """Give what a sample adds to the test of all samples together.

    With errors in the last bits that is nothing, unless the others may need its rows to show what varies.
    """
    views = (view for scores in (one.latest.measurement or {}).values() for view in scores.channels[:1])
    has_few_rows = any(view.rows < FEW_ROWS and view.width <= MOST_COLUMNS for view in views)
    answers = [answer for entry in one.ledger.evidence.entries for answer in entry.answers.values()]
    if not (one.measures_quality or has_few_rows) and all(
        each.is_identical or each.is_in_last_bits for each in answers
    ):
        return None
    given, is_reduced = one.latest, is_either_reduced(one.samples.pair)
    quantized = sorted(one.ledger.quantized_outputs())
    return Sums(given.measurement, given.written_measurement, quantized, is_reduced, one.measures_quality)


def _stored(findings: list[Finding]) -> list[Finding]:
    return [replace(finding, picture=None) for finding in findings]


def _number(error: float) -> float | None:
    return error if math.isfinite(error) else None

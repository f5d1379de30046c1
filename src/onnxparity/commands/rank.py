"""Which of several candidates is the fastest that is good enough?"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import ArrayLike

from onnxparity import progress
from onnxparity.commands.outputs import guarded
from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.commands.pipeline.plan import Plan
from onnxparity.commands.result import add_quality, float16_notes, result_of, versions
from onnxparity.errors import NoRoomError, UsageError
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.evidence.timing import MOST_SAMPLES, Timing, fastest_of, is_no_faster, timed
from onnxparity.files import write_text
from onnxparity.findings import BoxLayout, Ranked, RankReport, Task
from onnxparity.inputs.samples import Request, Runs, pair_up
from onnxparity.limits import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from onnxparity.options import Depth, File, Float16, Metric, Options, path_of
from onnxparity.report import text
from onnxparity.report.saved import json_of, without_users_data
from onnxparity.sides.opening import open_sides
from onnxparity.sides.serving.address import without_credentials
from onnxparity.sides.side import Side
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Values
from onnxparity.wording import count, duration, excerpt, listing, one_line

_REFERENCE = -1


@dataclass(kw_only=True, repr=False)
class Ranking(RankReport):
    """A ranking that can show itself: `print` gives the table that the command prints."""

    @property
    def ok(self) -> bool:
        return self.best is not None

    def to_json(self) -> str:
        return json_of(replace(self, command_line=None), RankReport)

    def to_html(self) -> str:
        """A whole page, which needs no network."""
        from onnxparity.report import html

        return html.page(self)

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__


def rank(
    reference: object,
    candidates: Sequence[object],
    inputs: object = None,
    *,
    outputs: Sequence[str] = (),
    map: Mapping[str, str] | None = None,
    search: Depth = "quick",
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    float16: Float16 = "as-written",
    task: Task | None = None,
    labels: File | ArrayLike = None,
    require: str | Sequence[str] = (),
    metric: Metric | Sequence[Metric] = (),
    boxes: BoxLayout | None = None,
    confidence: float | None = None,
    iou: float | None = None,
    classes: File | Sequence[str] = None,
    preprocess: str | Callable[..., Any] | None = None,
    prompt: str | Sequence[str] = (),
    chat: bool = False,
    tokenizer: File = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    steps: int | None = None,
    feedback: Mapping[str, str] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    trust: bool = False,
    headers: Mapping[str, str] | None = None,
    ca_cert: File = None,
    budget: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    memory: int = DEFAULT_MEMORY,
    html: File = None,
) -> Ranking:
    """Judge each candidate as `compare` does, and measure its size and its time.

    Args:
        reference: A text such as "model.onnx@ort:opt=none", a path, or a live model or function.
        candidates: The sides to choose from.
        inputs: As for `compare`, and so is each keyword.

    Returns:
        The ranking. Its `best` names the fastest candidate that passes, and printing it gives the command's table.

    Raises:
        UsageError: Where the command would exit 2, as for a reference that cannot be read.
    """
    options = Options.among(locals())
    if isinstance(candidates, str | os.PathLike) or not (candidates := list(candidates)):
        raise UsageError("rank takes a list of one candidate or more")
    plan = Plan(search, budget, Tolerance.of(atol, rtol), scoring=Scoring.of(options), explains=False, command="rank")
    plan = replace(plan, float16=float16)
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs  # which each candidate goes through
    with guarded(options, [reference, *candidates], [inputs]):
        with Workspace(timeout, memory) as workspace:
            (standard,) = open_sides(workspace, reference, trust=trust, access=options.access)
            contest = _Contest(standard, Request.of(inputs, options, [standard]), plan, options, workspace)
            for number, candidate in enumerate(candidates, 1):
                with progress.heard_by(lambda _: None):
                    contest.judge(candidate, number)
                progress.say(f"{number} of {count(len(candidates), 'candidate')} judged")
            ranking = contest.ranking()
        if page := path_of(html):
            write_text(page, ranking.to_html())
    return ranking


@dataclass
class _Contest:
    reference: Side
    request: Request
    plan: Plan
    options: Options
    workspace: Workspace
    _rows: list[Ranked] = field(default_factory=list)
    _runs: Runs = field(default_factory=Runs)
    _to_time: dict[int, tuple[Side, list[Values]]] = field(default_factory=dict)
    """By the row."""
    _notes: dict[str, list[str]] = field(default_factory=dict)
    """Each with the candidates that it is about."""

    @property
    def _prompts(self) -> Sequence[str]:
        return self.request.prompts.texts if self.request.prompts else ()

    def judge(self, candidate: object, number: int) -> None:
        name = f"<candidate {number}>"
        name = without_credentials(os.fspath(candidate)) if isinstance(candidate, str | os.PathLike) else name
        try:
            self._rows.append(self._row(name, candidate))
        except NoRoomError:
            raise
        except UsageError as error:
            told = str(error)
            for place, prompt in enumerate(self._prompts, 1):  # which stay out of the JSON
                told = told.replace(f"the prompt {excerpt(prompt)}", f"prompt {place}")
            self._rows.append(Ranked(name, "error", one_line(told)))

    def _row(self, name: str, candidate: object) -> Ranked:
        (side,) = open_sides(self.workspace, candidate, trust=self.options.trust, access=self.options.access)
        samples = pair_up(self.reference, side, self.request)
        samples.reference_runs = self._runs
        comparison = Comparison(samples, self.plan.fitted_to(samples, self.options))
        result = result_of(comparison, diagnosis := comparison.run())
        add_quality(result, comparison, diagnosis)
        result.notes += float16_notes(comparison, diagnosis)
        report = without_users_data(result, self._prompts)
        for note in report.notes:
            self._notes.setdefault(note, []).append(name)
        if samples.recordings and not comparison.first.has_failed():  # which cannot go back to their first samples
            self._to_time[len(self._rows)] = samples.pair.candidate, [comparison.first.candidate.feeds]
        elif not comparison.first.has_failed():
            self._to_time[len(self._rows)] = samples.pair.candidate, samples.feeds_of("candidate", MOST_SAMPLES)
            self._to_time[_REFERENCE] = samples.pair.reference, samples.feeds_of("reference", MOST_SAMPLES)
        failure = comparison.first.candidate.failure
        summary = f"{result.summary}: {failure}" if failure else result.summary
        return Ranked(name, result.verdict, summary, report.quality, side.size)

    def ranking(self) -> Ranking:
        rows = self._rows
        if len({(each.verdict, each.summary) for each in rows}) == 1 and rows[0].verdict == "error":
            raise UsageError(rows[0].summary)  # so it is about the inputs or the reference
        reference = Ranked(self.reference.name, None, bytes=self.reference.size)
        timings = timed(self._to_time, self.workspace)
        for place, timing in timings.items():
            (reference if place == _REFERENCE else rows[place]).seconds = timing.seconds
        best, rivals = _best(rows, timings)
        judged = sum(each.verdict != "error" for each in rows)
        notes = [note if len(names) == judged else f"{listing(names)}: {note}" for note, names in self._notes.items()]
        if best is not None and is_no_faster(timings.get(best), timings.get(_REFERENCE)):
            notes.insert(0, no_faster(reference, rows[best]))
        return Ranking(
            best=None if best is None else rows[best].name,
            summary=NONE_PASSES if best is None else why_best(rows[best], [rows[each] for each in rivals]),
            reference=reference,
            candidates=rows,
            notes=notes,
            versions=versions(side for side, _ in self._to_time.values()),
        )


def _best(rows: list[Ranked], timings: dict[int, Timing]) -> tuple[int | None, list[int]]:
    """Pick the smallest of the fastest rows that pass. Gives the others that are as fast, too."""
    passing = fastest_of((place for place, each in enumerate(rows) if each.passes), timings)
    best = min(passing, key=lambda place: (rows[place].bytes or float("inf"), rows[place].seconds or 0), default=None)
    return best, [place for place in passing if place != best]


# What the report says

NONE_PASSES = "no candidate passes"


def why_best(best: Ranked, rivals: list[Ranked]) -> str:
    if best.seconds is None:
        return f"{best.name} is the smallest that passes; none of those could be timed"
    if not rivals:
        return f"{best.name} is the fastest that passes"
    others = listing(each.name for each in rivals)
    return f"{best.name} is the smallest of the fastest that pass: its time cannot be told from that of {others}"


def no_faster(reference: Ranked, best: Ranked) -> str:
    times = f"{duration(best.seconds)} against {duration(reference.seconds)}"
    return f"No candidate that passes is faster than the reference here: {times}. Choose one only for its size."

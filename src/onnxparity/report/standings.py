"""A ranking's table and sentences, which the terminal and the page share."""

from collections.abc import Iterator

from onnxparity.findings import Ranked, RankReport
from onnxparity.report.quality import rows_and_samples
from onnxparity.wording import duration, percent, size

_LEADING = {
    "classify": ("expected_accuracy", "top1"),
    "generate": ("expected_accuracy", "kl"),
    "embed": ("neighbours", "cosine"),
    "detect": ("matched",),
    "segment": ("worst_iou",),
    "audio": ("spectral_distance",),
    "rerank": ("ndcg", "top1"),
    "keypoints": ("peak_distance",),
}
"""The metrics of each task that get a column. The JSON has the others."""


def outcome(report: RankReport) -> str:
    return "none" if report.best is None else "best"


def mood(row: Ranked) -> str:
    return "good" if row.passes else "unsure" if row.verdict in ("inconclusive", "error") else "bad"


def table(report: RankReport) -> list[list[str]]:
    """Give the heads, the reference's row, and those of the candidates in the order in which they were named."""
    qualities = [each.quality for each in report.candidates if each.quality]
    asked = (requirement.metric for each in qualities for requirement in each.requirements)
    leading = (name for each in qualities for name in _LEADING.get(each.task, ()))
    names = dict.fromkeys([*asked, "accuracy", "wer", *leading, "error_to_spread"])
    metrics = [name for name in names if any(name in each.metrics for each in qualities)]
    rows = [
        [
            each.name,
            each.verdict or "reference",
            *(_cell(each, name) for name in metrics),
            size(each.bytes),
            duration(each.seconds),
        ]
        for each in (report.reference, *report.candidates)
    ]
    return [["model", "verdict", *metrics, "size", "time"], *rows]


def _cell(row: Ranked, metric: str) -> str:
    if not row.quality or (value := row.quality.metrics.get(metric)) is None or row.quality.counts.get(metric) == 0:
        return "-"
    return percent(value) if metric == "error_to_spread" else f"{value:.4g}"


def reasons(report: RankReport) -> list[str]:
    return [f"{each.name}: {each.summary}." for each in report.candidates if not each.passes]


def method(report: RankReport) -> Iterator[str]:
    told = []
    if quality := next(filter(None, (each.quality for each in report.candidates)), None):
        task = quality.task + (" (a guess; --task sets it)" if quality.is_guessed else "")
        told.append(f"The task is {task}, measured over {rows_and_samples(quality.rows, quality.samples)}.")
    if any(each.seconds for each in report.candidates):
        told.append("A time is the median for one sample, here.")
    if any(each.verdict in ("different", "crashed", "invalid") for each in report.candidates):
        told.append("`onnxparity compare` tells where a candidate fails, and what to change.")
    yield " ".join(told)

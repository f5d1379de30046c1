"""The first line of a report on a miss over all the samples, or on evidence that is missing."""

from onnxparity.findings import SetAside
from onnxparity.report import headlines
from onnxparity.report.quality import missed_requirement
from onnxparity.verdict.judge import Judgement, Miss


def of_miss(miss: Miss) -> str | None:
    """Tell of a miss; None for that of a ceiling, which the output's own gap tells."""
    if miss.is_required:
        return missed_requirement(miss.bound, miss.figure.value)
    if miss.bound.metric == "error_to_spread":
        return None
    return headlines.of_miss(miss.output, miss.bound, miss.figure.value, miss.is_as_written)


def of_doubt(judgement: Judgement, lacking: tuple[str, ...], set_aside: list[SetAside]) -> str:
    """Say why there is no verdict, and what would give one."""
    reason = judgement.reason or "incomplete"
    if reason == "lacks an output":
        return headlines.lacks_outputs(lacking)
    if reason == "nothing left":
        return headlines.nothing_left(set_aside)
    for miss in judgement.misses[:1]:
        figure = miss.figure
        if reason == "alike samples":
            return headlines.alike_samples(miss.output, figure.value)
        if reason == "too few samples":
            end = figure.high if figure.value < miss.bound.bound else figure.low
            return headlines.too_few_samples(of_miss(miss) or "", figure.value, miss.bound.bound, end, figure.count)
    return headlines.no_verdict(judgement.input, reason) if judgement.input else headlines.REASONS[reason]

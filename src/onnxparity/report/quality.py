"""The sentences about quality, which lead a report."""

import math
from collections.abc import Iterator

from onnxparity.findings import Generated, Quality, Requirement
from onnxparity.report.headlines import beside
from onnxparity.wording import count, excerpt, listing, percent

_TOO_FEW, _GOOD = 0.1, 0.9
"""A share whose interval is wider than the first, and reaches the second, may be that of a good model or a poor one."""
_NO_DIVERGENCE = 1e-6
"""A KL divergence under this is float32 rounding, and its interval of no interest."""
_PHRASES = {
    "cosine": "mean cosine {:.4f}",
    "neighbours": "{:.0%} of the nearest neighbours kept",
    "expected_accuracy": "expected accuracy {:.3f}",
    "iou": "mean IoU {:.3f}",
    "kept": "{:.0%} of the values kept, where that is worst",
    "worst_iou": "worst class {:.3f}",
    "worst_matched": "{:.0%} in the worst class or size",
    "kl": "KL divergence {:.3g} nats",
    "perplexity_ratio": "perplexity {:.3f} times the reference's",
    "spectral_distance": "spectral distance {:.2g} dB",
    "length_ratio": "length {:.3f} times the reference's",
    "ndcg": "NDCG {:.3f}",
    "peak_distance": "keypoints move by {:.3g} on average",
    "wer": "word error rate {:.1%} against the reference",
    "max_error": "largest error {:.3g}",
}
_SHARES = {
    "top1": "top-1 kept on {:,} of {:,}",
    "matched": "{:,} of {:,} detections matched",
    "same_tokens": "{:,} of {:,} freely generated tokens alike",
}


def figures(quality: Quality) -> str:
    """Give the metrics on one line, as in "top-1 kept on 37 of 40; accuracy 91.2% to 90.9%"."""
    names = (name for name in quality.metrics if name != "reference_accuracy")
    return "; ".join(_figure(quality, name) + _elsewhere(quality, name) for name in names)


def _elsewhere(quality: Quality, metric: str) -> str:
    """Name the output in which a metric is worst, if that is not the main one."""
    if metric == "error_to_spread":
        return f' of "{quality.worst_output}"' if quality.worst_output not in (None, quality.output) else ""
    worst = [name for name, own in quality.by_output.items() if own.get(metric, math.nan) == quality.metrics[metric]]
    return f' in "{worst[0]}"' if worst and quality.output not in worst else ""


def _figure(quality: Quality, name: str) -> str:
    if (value := quality.metrics[name]) is None or not math.isfinite(value):
        return f"{name} is spoilt by a NaN or an infinity"
    if name in _SHARES and name in quality.counts:
        return _SHARES[name].format(round(value * quality.counts[name]), quality.counts[name])
    if name == "kl" and name in quality.intervals and value >= _NO_DIVERGENCE:
        low, high = quality.intervals[name]
        return f"{_PHRASES[name].format(value)} (95% interval {max(low, 0):.2g} to {high:.2g})"
    if name == "error_to_spread":
        return f"error {percent(value)} of the spread"
    if name == "accuracy" and (before := quality.metrics.get("reference_accuracy")) is not None:
        return f"accuracy {before:.1%} to {value:.1%}"
    return _PHRASES[name].format(value) if name in _PHRASES else f"{name} {value:.4g}"


def remarks(quality: Quality, is_generated: bool) -> Iterator[str]:
    """Say what the figures were measured on, how the requirements came out, and where the samples are too few."""
    task = f"The task is {quality.task}" + (" (a guess; --task sets it)" if quality.is_guessed else "")
    boxes = f", with boxes as {quality.box_layout}" if quality.box_layout else ""
    yield f'{task}, measured on "{quality.output}" over {rows_and_samples(quality.rows, quality.samples)}{boxes}.'
    if quality.worst_classes and not is_generated:
        told = (f"{each.name} ({each.kept:,} of {each.count:,} kept)" for each in quality.worst_classes)
        yield f"The worst by class: {listing(told)}."
    for is_met, word in ((False, "Missed"), (True, "Met")):
        if chosen := [each for each in quality.requirements if each.is_met == is_met]:
            yield f"{word}: {listing(chosen)}."
    if is_generated:
        yield "That input was generated, and says little about your task: pass real --inputs."
    for name, (low, high) in () if is_generated else quality.intervals.items():
        is_open = any(each.metric == name and low < each.bound < high for each in quality.requirements)
        if is_open or (name in _SHARES and not quality.generated and high - low > _TOO_FEW and high >= _GOOD):
            span = f"{low:.1%} to {high:.1%}" if name in (*_SHARES, "accuracy") else f"{low:.4g} to {high:.4g}"
            yield f"The samples are too few to tell: on more like them, {name} may be {span} (95% interval)."
    for generated in () if is_generated else quality.generated:
        yield from texts(generated)


def of_the_worst(quality: Quality) -> str:
    """Say which samples the page shows, of how many."""
    changed = f" In all, {quality.changed_samples:,} get another class." if quality.changed_samples else ""
    shown = f"These are {len(quality.worst)} of {count(quality.samples, 'sample')}.{changed}"
    return f"{shown} Each error is a share of the spread of the reference's output."


def rows_and_samples(rows: int, samples: int) -> str:
    return f"{count(rows, 'row')} in {count(samples, 'sample')}" if rows > samples else count(samples, "sample")


def missed_requirement(requirement: Requirement, value: float | None) -> str:
    if value is None or math.isnan(value):
        return f"{requirement.metric} is no number, which misses {requirement}"
    return f"{requirement.metric} is {beside(value, requirement.bound, 4)}, which misses {requirement}"


_NEAR_TIE = 0.5
"""Two tokens are nearly tied if the reference gives the second at least this share of the first's probability."""


def texts(generated: Generated) -> Iterator[str]:
    """Show what each side generated from a prompt, and where the two part."""
    if not (generated.reference or generated.candidate):  # as in a saved report
        alike = f"the first {generated.same:,} of {count(generated.length, 'generated token')} are alike"
        yield f"From {excerpt(generated.prompt)}, {alike}."
        return
    if generated.same == generated.length:
        yield f"From {excerpt(generated.prompt)}, both generate {generated.reference!r}"
        return
    yield f"From {excerpt(generated.prompt)}:"
    yield f"reference: {generated.reference!r}"
    yield f"candidate: {generated.candidate!r}"
    if generated.parting:
        (ours, first), (theirs, second) = generated.parting
        tie = " That is a near tie." if second >= _NEAR_TIE * first else ""
        chances = f"The reference gives them {percent(first)} and {percent(second)}."
        yield f"They part at token {generated.same + 1}: {ours!r} against {theirs!r}. {chances}{tie}"

"""The errors that audits have explained. An input that ran bare may rest on them, unless its own stands out."""

from dataclasses import dataclass

from onnxparity import policy
from onnxparity.verdict.record import Answer, Entry


def stands_out(error_to_spread: float, audited: float) -> bool:
    """Say whether an input that ran bare errs too much to rest on those that were audited."""
    return not error_to_spread <= max(policy.STANDS_OUT * audited, policy.LAST_BITS)


@dataclass(frozen=True)
class _Errors:
    """The largest of one output on some samples. A fault that few elements have shows only in the last two."""

    error_to_spread: float
    peak: float
    by_channel: tuple[float, ...]

    @classmethod
    def of(cls, answer: Answer) -> "_Errors":
        return cls(answer.error_to_spread, answer.gap.max_error or 0.0, answer.by_channel)

    def joined(self, other: "_Errors") -> "_Errors":
        fit = len(self.by_channel) == len(other.by_channel)
        by_channel = tuple(map(max, self.by_channel, other.by_channel)) if fit else self.by_channel
        return _Errors(max(self.error_to_spread, other.error_to_spread), max(self.peak, other.peak), by_channel)

    def covers(self, other: "_Errors") -> bool:
        channels = (
            zip(other.by_channel, self.by_channel, strict=True) if len(self.by_channel) == len(other.by_channel) else ()
        )
        if not all(error <= policy.CHANNEL_STANDS_OUT * usual for error, usual in channels):
            return False
        return other.peak <= policy.STANDS_OUT * self.peak and not stands_out(
            other.error_to_spread, self.error_to_spread
        )


class Audited:
    def __init__(self) -> None:
        self._on_any: dict[str, float] = {}
        self._on_samples: dict[str, _Errors] = {}

    def add(self, entry: Entry) -> bool:
        """Take in an entry, and say whether any bare one may rest on it that could not before."""
        if entry.is_bare:
            return False
        before = dict(self._on_any), dict(self._on_samples)
        for name, answer in entry.answers.items():
            if answer.is_identical or answer.is_within_tolerance or answer.score is not None:
                self._on_any[name] = max(self._on_any.get(name, 0), answer.largest_error)
            if entry.kind == "sample" and not entry.is_as_written and _is_only_rounding(entry, name):
                own = _Errors.of(answer)
                self._on_samples[name] = self._on_samples.get(name, own).joined(own)
        return before != (self._on_any, self._on_samples)

    def covers(self, entry: Entry, name: str) -> bool:
        answer = entry.answers[name]
        if entry.kind == "sample":
            return name in self._on_samples and self._on_samples[name].covers(_Errors.of(answer))
        return name in self._on_any and not stands_out(answer.error_to_spread, self._on_any[name])


def _is_only_rounding(entry: Entry, name: str) -> bool:
    """What a tie or clipping costs is added up over the samples, so no other sample may rest on it."""
    answer = entry.answers[name]
    if answer.is_identical or answer.is_within_tolerance or (answer.score is not None and answer.score <= policy.LIMIT):
        return True
    return any(
        (each.kind, each.output) == ("overall", name) and each.score <= policy.LIMIT for each in entry.exemptions
    )

"""How long sides take on the same samples. They take turns, so that a busy moment slows all alike."""

import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from onnxparity import progress
from onnxparity.errors import RunError
from onnxparity.sides.side import Side
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Values

Key = TypeVar("Key", bound=Hashable)
MOST_SAMPLES = 8
"""The first few stand for all. It caps the cost."""
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_FOR_EACH = 5, 50, 0.3
_ALIKE = 1.05
"""Two sessions of one file differ by a few percent, by where their weights lie in memory."""


@dataclass(frozen=True)
class Timing:
    rounds: Sequence[float]
    """The seconds for one sample, in each round."""

    @property
    def seconds(self) -> float:
        return float(np.median(self.rounds))

    def is_slower_than(self, other: "Timing") -> bool:
        """Say whether it is so by a margin, and in three rounds of four."""
        return self.has_margin_over(other) and bool(np.mean(np.greater(self.rounds, other.rounds)) >= 0.75)

    def has_margin_over(self, other: "Timing") -> bool:
        return self.seconds > _ALIKE * other.seconds


def timed(sides: Mapping[Key, tuple[Side, list[Values]]], workspace: Workspace) -> dict[Key, Timing]:
    """Time each side on its feeds. One that fails on them, or is only a recording, is left out."""
    progress.say("timing the sides")
    workspace.rest()
    rounds: dict[Key, list[float]] = {}
    for key, (side, samples) in sides.items():
        with suppress(RunError):
            if samples and not side.recording:
                side.seconds(samples)  # which loads it, and has its runtime plan for each shape
                rounds[key] = []
    end = time.monotonic() + _SECONDS_FOR_EACH * len(rounds)
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() > end:
            break
        for key in list(rounds):
            side, samples = sides[key]
            try:
                rounds[key].append(side.seconds(samples) / len(samples))
            except RunError:
                del rounds[key]
    return {key: Timing(each) for key, each in rounds.items()}


def fastest_of(keys: Iterable[Key], timings: Mapping[Key, Timing]) -> list[Key]:
    """Pick those whose time cannot be told from the lowest; all of them if none was timed."""
    keys = list(keys)
    lowest = min((timings[key] for key in keys if key in timings), key=lambda each: each.seconds, default=None)
    return [key for key in keys if key in timings and not timings[key].is_slower_than(lowest)] if lowest else keys


def is_no_faster(timing: Timing | None, than: Timing | None) -> bool:
    return bool(timing and than and not than.has_margin_over(timing))

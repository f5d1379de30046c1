"""The noise that stands in for one value's rounding."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from onnxparity import policy
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Array, cast, sample, widened

_PERIOD, _SHORT_PERIOD = 524287, 16381  # primes, so that the noise repeats in step with no axis


@dataclass(frozen=True)
class Nudge:
    op: str
    """Mul for a relative error, Add for an absolute one."""
    size: float
    """The root mean square of that error."""
    drifts: bool = False
    """Whether neighbouring elements also err together.

    A long sum rounds in proportion to its running total. That is small where signs are mixed and large where
    the terms are sorted, and only noise that varies slowly along the sum tells the two apart.
    """

    @property
    def level(self) -> float:
        """One of few sizes, so that values share their pools."""
        return 2 ** (round(2 * math.log2(self.size)) / 2)

    def draw(self, like: Array, is_on: bool, workspace: Workspace, rng: np.random.Generator) -> Array:
        size = is_on * self.level
        period = _SHORT_PERIOD if like.size <= _SHORT_PERIOD // 4 and not self.drifts else _PERIOD
        length = 1 << (like.size + period).bit_length()
        drifts = self.drifts and size > 0
        centre = float(self.op == "Mul")
        pool = workspace.shared(
            (centre, size, drifts, like.dtype, length),
            lambda: np.resize(cast(centre + size * _pattern(drifts)[:period], like.dtype), length),
        )
        start = int(rng.integers(period // 16)) * 16
        noise = pool[start : start + like.size].reshape(like.shape)
        if size and is_masked(like):
            return np.where(widened(like) < policy.ABSORBING, np.array(centre, like.dtype), noise)
        return noise


def is_masked(array: Array) -> bool:
    return bool((widened(sample(array, 1024)) < policy.ABSORBING).any())


@cache
def _pattern(drifts: bool) -> Array:
    rng = np.random.default_rng(1)
    pattern = rng.uniform(-1, 1, _PERIOD) * math.sqrt(3)
    for run in (61, 509, 4093, 32749) if drifts else ():
        pattern += np.repeat(rng.choice([-0.4, 0.4], _PERIOD // run + 1), run)[:_PERIOD]
    return pattern

"""The noise that stands in for one value's rounding."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Array, cast, sample, widened

_PERIOD = 524287  # a prime, so that the noise repeats in step with no axis
_ABSORBING = -1e7
"""A mask below this swallows the score that is added to it, exactly and on every runtime."""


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

    def draw(self, like: Array, strength: float, workspace: Workspace, rng: np.random.Generator) -> Array:
        size = strength * self.level
        length = 1 << (like.size + _PERIOD).bit_length()
        drifts = self.drifts and size > 0
        centre = float(self.op == "Mul")
        pool = workspace.shared(
            (centre, size, drifts, like.dtype, length),
            lambda: np.resize(cast(centre + size * _pattern(drifts), like.dtype), length),
        )
        start = int(rng.integers(_PERIOD // 16)) * 16
        noise = pool[start : start + like.size].reshape(like.shape)
        if size and is_masked(like):
            return np.where(widened(like) < _ABSORBING, np.array(centre, like.dtype), noise)
        return noise


def is_masked(array: Array) -> bool:
    return bool((widened(sample(array, 1024)) < _ABSORBING).any())


@cache
def _pattern(drifts: bool) -> Array:
    rng = np.random.default_rng(1)
    pattern = rng.uniform(-1, 1, _PERIOD) * math.sqrt(3)
    for run in (61, 509, 4093, 32749) if drifts else ():
        pattern += np.repeat(rng.choice([-0.4, 0.4], _PERIOD // run + 1), run)[:_PERIOD]
    return pattern

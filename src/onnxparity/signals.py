"""An error beside the signal that it disturbs: its root mean square over the spread of the right values."""

import math
from dataclasses import dataclass

from onnxparity import policy


@dataclass(frozen=True)
class Signal:
    """The sums that give the error over the spread. Those of several samples add up."""

    count: int = 0
    mean: float = 0.0
    deviation: float = 0.0
    """The sum of the right values' squared distances from their mean."""
    error: float = 0.0
    """The sum of the squared errors."""

    def __add__(self, other: "Signal") -> "Signal":
        count, shift = self.count + other.count, other.mean - self.mean
        weight = other.count / (count or 1)
        deviation = self.deviation + other.deviation + shift * shift * self.count * weight
        return Signal(count, self.mean + shift * weight, deviation, self.error + other.error)

    @property
    def spread(self) -> float:
        """The standard deviation; for very few values or equal ones, their magnitude."""
        deviation = math.sqrt(self.deviation / (self.count or 1))
        is_constant = deviation <= policy.CONSTANT * abs(self.mean)
        return math.hypot(deviation, self.mean) if is_constant or self.count < policy.FEW_ELEMENTS else deviation

    @property
    def noise(self) -> float:
        """The error's root mean square."""
        return math.sqrt(self.error / (self.count or 1))

    @property
    def error_to_spread(self) -> float:
        return self.noise and (self.noise / self.spread if 0 < self.spread < math.inf else math.inf)

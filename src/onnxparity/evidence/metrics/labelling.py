"""The user's labels, row by row, and the signs that they are not meant as they are read."""

from dataclasses import dataclass, field

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.tensors.values import Array
from onnxparity.wording import count

_FEWEST_GAINED = 4
"""Rows that another reading must get right beyond this one. Fewer may be chance."""


@dataclass
class Labelling:
    labels: Array
    rows: int = 0
    _answers: list[tuple[str, Array]] = field(default_factory=list)
    """Each sample's name, and the reference's class for each of its rows."""

    def next(self, name: str, answers: Array, classes: int | None) -> Array:
        """Give the labels of the next sample, which has these answers among so many classes."""
        start, self.rows = self.rows, self.rows + len(answers)
        if self.rows > len(self.labels):
            raise UsageError(f"there {self._are}, but the samples have {self.rows:,} rows or more")
        if not start and classes and not 0 <= self.labels.min() <= self.labels.max() < classes:
            raise UsageError(out_of_range(int(self.labels.min()), int(self.labels.max()), classes))
        self._answers.append((name, answers))
        return self.labels[start : self.rows]

    def check_complete(self) -> None:
        """Refuse labels that are left over, or of which the reference gets far more right in another reading."""
        if self.rows != len(self.labels):
            raise UsageError(f"there {self._are}, but the samples have {count(self.rows, 'row')}")
        in_turn = np.concatenate([each for _, each in self._answers])
        by_plain_name = np.concatenate([each for _, each in sorted(self._answers, key=lambda named: named[0])])
        right = int((in_turn == self.labels).sum())
        for answers, reading in ((by_plain_name, PLAIN_ORDER), (in_turn + 1, FROM_ONE)):
            better = int((answers == self.labels).sum())
            if better - right >= max(_FEWEST_GAINED, (self.rows - right) / 3):
                raise UsageError(misread(reading, better, right, self.rows))

    @property
    def _are(self) -> str:
        return "is 1 label" if len(self.labels) == 1 else f"are {len(self.labels):,} labels"


# What the report says

PLAIN_ORDER = "follow the plain order of the files' names, while numbers in them are read as numbers (2 before 10)"
FROM_ONE = "count from 1, and the model's classes count from 0"


def out_of_range(lowest: int, highest: int, classes: int) -> str:
    hint = ": subtract 1 from each" if lowest > 0 and highest == classes else ""
    return f"the labels go from {lowest} to {highest}, and the model's classes from 0 to {classes - 1}{hint}"


def misread(reading: str, better: int, right: int, rows: int) -> str:
    return f"the labels seem to {reading}. That way, the reference gets {better:,} of {rows:,} right, not {right:,}"

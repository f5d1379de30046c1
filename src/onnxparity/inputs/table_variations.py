"""Variations on rows of a table, for an estimator: each column keeps its own values, and trees get their thresholds."""

from collections.abc import Iterator

import numpy as np

from onnxparity.inputs.generate import Hints
from onnxparity.inputs.roles import Roles
from onnxparity.inputs.vary import Variation, Variations
from onnxparity.tensors.values import Array, Spec, Values, is_float

_ROWS = 256
"""In each variation, however many the user has. More cost time, and fewer meet too few of a forest's splits."""


def some_rows(sample: Values, specs: dict[str, Spec]) -> Values:
    """Cut a table short, or repeat its rows, if the model takes any number of them."""
    lengths = {len(value) for value in sample.values() if np.ndim(value)}
    is_free = all(
        spec.shape is None or not isinstance(spec.shape[0], int) for spec in specs.values() if spec.shape != ()
    )
    if len(lengths) != 1 or not is_free or not (length := lengths.pop()):
        return sample
    # Evenly spaced, since a table is often sorted.
    rows = np.arange(_ROWS) * length // _ROWS
    return {name: value[rows] if np.ndim(value) else value for name, value in sample.items()}


class TableVariations(Variations):
    def __init__(self, sample: Values, specs: dict[str, Spec], roles: Roles, hints: Hints, seed: int) -> None:
        self._has_missing = any(
            is_float(each.dtype) and np.isnan(each).any() for each in map(np.asarray, sample.values())
        )
        super().__init__(some_rows(sample, specs), specs, roles, hints, seed)
        self._thresholds = roles.thresholds

    def quick(self) -> Iterator[Variation]:
        yield from super().quick()
        yield from self._changed("values at the trees' thresholds", self._floats + self._integers, self._at_thresholds)
        if self._has_missing:
            yield from self._missing_values()

    def thorough(self) -> Iterator[Variation]:
        yield from self._missing_values() if not self._has_missing else ()
        yield from super().thorough()

    def _missing_values(self) -> Iterator[Variation]:
        yield from self._changed("missing values", self._floats, self._sprinkled(np.nan, share=0.2), extreme=True)

    def _redrawn(self, name: str, array: Array) -> Array:
        if array.ndim != 2:
            return super()._redrawn(name, array)
        return np.stack([Variations._redrawn(self, name, column) for column in array.T], axis=1)

    def _at_thresholds(self, name: str, array: Array) -> Array:
        changed = array.reshape(len(array), -1).copy()
        for column, thresholds in self._thresholds.get(name, {}).items():
            chosen = self._rng.random(len(array)) < 0.5
            changed[chosen, column] = self._rng.choice(thresholds, chosen.sum())
        return changed.reshape(array.shape)

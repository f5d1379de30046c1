"""The dynamic axes of a signature, and samples resized along them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from onnxparity.inputs.generate import axis_terms, is_batch_name
from onnxparity.tensors.values import Spec, Values


@dataclass(frozen=True)
class Axis:
    """One size that may vary, with every place (input and position) where it shows."""

    name: str
    places: tuple[tuple[str, int], ...]
    size: int

    @property
    def is_batch(self) -> bool:
        return is_batch_name(self.name)


def dynamic_axes(specs: dict[str, Spec], sample: Values) -> list[Axis]:
    """Find the sample's dynamic axes. Those of one name are one axis, as are nameless ones of one size and position."""
    places: dict[str, list[tuple[str, int]]] = defaultdict(list)
    sizes: dict[str, int] = {}
    nameless: dict[tuple[int, int], str] = {}
    for name, spec in specs.items():
        value = sample.get(name)
        if not isinstance(value, np.ndarray) or spec.shape is None or len(spec.shape) != value.ndim:
            continue
        for position, (dim, size) in enumerate(zip(spec.shape, value.shape, strict=True)):
            terms = [nameless.setdefault((position, size), f"{name}[{position}]")] if dim is None else axis_terms(dim)
            if dim == "total_sequence_length":  # the decoders' convention for the sum of these two
                terms = ["past_sequence_length", "sequence_length"]
            for term in terms:
                places[term].append((name, position))
            if terms in ([dim], [nameless.get((position, size))]):
                sizes[terms[0]] = size
    return [Axis(name, tuple(places[name]), size) for name, size in sizes.items()]


def resized(sample: Values, axis: Axis, size: int) -> Values:
    """Cut the sample short or tile it along an axis, so that its values stay as meaningful as they were."""
    changed = dict(sample)
    for name, position in axis.places:
        array = changed[name]
        length = array.shape[position]
        wanted = max(length + size - axis.size, 0)
        if length:
            changed[name] = np.take(array, np.arange(wanted) % length, axis=position)
        else:
            changed[name] = np.zeros((*array.shape[:position], wanted, *array.shape[position + 1 :]), array.dtype)
    return changed


def with_fewer_rows(sample: Values, specs: dict[str, Spec], most: int) -> Values:
    """Cut a sample's batch short, if its size is free."""
    batch = next((axis for axis in dynamic_axes(specs, sample) if axis.is_batch and axis.size > most), None)
    return resized(sample, batch, most) if batch else sample

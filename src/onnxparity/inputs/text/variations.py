"""Variations on a prompt that break language models: one token, padding, unequal lengths, a long context."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnxparity.inputs.axes import dynamic_axes
from onnxparity.inputs.generate import Hints
from onnxparity.inputs.roles import Roles
from onnxparity.inputs.text.feeds import FEATURES, MASK, SOURCE_MASK, SOURCE_TOKENS, TOKENS, fitted
from onnxparity.inputs.vary import Variation, Variations
from onnxparity.tensors.values import Array, Spec, Values

_USUAL_SHAPES = {"input_features": (1, 80, 3000), "input_values": (1, 16000)}
"""Whisper's features, and a second of sound."""
_LONG, _VERY_LONG = 259, 1027
"""Just past the usual windows and block sizes. The scores of a large vocabulary take 0.5 MB for each token."""


@dataclass(frozen=True)
class Bounds:
    """What a model's tokens must keep to."""

    context_length: int | None
    head_size: int | None
    padded_ends: frozenset[str]


class TextVariations(Variations):
    """Changes only the prompt's tokens and their mask. The other inputs are made to fit them."""

    def __init__(self, sample: Values, specs: dict[str, Spec], roles: Roles, bounds: Bounds, seed: int) -> None:
        super().__init__(sample, specs, roles, Hints(), seed)
        self._specs, self._bounds = specs, bounds
        self._name, self._mask = (SOURCE_TOKENS, SOURCE_MASK) if SOURCE_TOKENS in sample else (TOKENS, MASK)
        self._prompt = sample[self._name][0]
        self._vocabulary = roles.index_limits.get(self._name, int(self._prompt.max()) + 1)
        self._axes = [axis for axis in dynamic_axes(specs, sample) if self._name in dict(axis.places)]
        shape = specs[self._name].shape or (None, None)
        self._fixes_rows, self._fixes_length = (isinstance(size, int) for size in shape)

    def quick(self) -> Iterator[Variation]:
        length = max(len(self._prompt), 4)
        yield Variation("other tokens", self._of(self._drawn(len(self._prompt))))
        if (rows := self._changed_rows(self._name)).size:
            yield Variation("the rows in which two tables differ", self._of(self._rng.choice(rows, len(self._prompt))))
        if self._fixes_length:
            return
        yield Variation("one token", self._of(self._prompt[-1:]))
        rows_of_batch = [self._drawn(length), self._drawn(length // 2)][self._fixes_rows :]
        if self._mask in self._specs and "right" in self._bounds.padded_ends:
            yield Variation("a batch of unequal lengths", self._of(*rows_of_batch, length=length))
        if self._mask in self._specs and "left" in self._bounds.padded_ends:
            yield Variation("left padding", self._of(*rows_of_batch, length=length, is_left=True))
        yield from self._long(_LONG)

    def thorough(self) -> Iterator[Variation]:
        yield from self.quick()
        yield from self._long(_VERY_LONG)
        while True:
            length = len(self._prompt) if self._fixes_length else int(self._rng.integers(2, 64))
            yield Variation(f"{length} other tokens", self._of(self._drawn(length)))

    def sizes(self) -> Iterator[Variation]:
        for axis in self._axes:
            rows = [self._prompt] * 2 if axis.is_batch else [np.resize(self._prompt, axis.size // 2 or 2)]
            yield Variation(f"{axis.name}={2 if axis.is_batch else len(rows[0])}", self._of(*rows), axis)

    def other_rows(self) -> Iterator[Values]:
        return (self._of(self._drawn(len(self._prompt))) for _ in range(7))

    def _long(self, wanted: int) -> Iterator[Variation]:
        length = min(wanted, self._bounds.context_length or wanted)
        if length > len(self._prompt) and not self._fixes_length:
            # Mostly the prompt over again, since a quantized model errs far more on random tokens than on text.
            tokens = np.resize(np.append(self._prompt, self._drawn(1)), length)
            yield Variation(f"a context of {length:,} tokens", self._of(tokens))

    def _drawn(self, length: int) -> Array:
        return self._rng.integers(0, self._vocabulary, length)

    def _of(self, *rows: Array, length: int | None = None, is_left: bool = False) -> Values:
        """Make a sample of these rows of tokens, padded to one length."""
        widths = [((length or len(row)) - len(row), 0)[:: 1 if is_left else -1] for row in rows]
        tokens = np.stack([np.pad(row, width) for row, width in zip(rows, widths, strict=True)])
        mask = np.stack([np.pad(np.ones_like(row), width) for row, width in zip(rows, widths, strict=True)])
        start = {TOKENS: self._sample[TOKENS][:1].repeat(len(rows), axis=0)}
        return fitted(start | {self._name: tokens, self._mask: mask}, self._specs, self._bounds.head_size)


def drawn_prompt(specs: Mapping[str, Spec], vocabulary: int, seed: int) -> Values:
    """Draw the tokens of a first sample, or an encoder's features."""
    rng = np.random.default_rng(seed)
    for name in specs.keys() & FEATURES:
        sizes = zip(specs[name].shape or (None,) * 3, _USUAL_SHAPES[name], strict=False)
        return {name: rng.standard_normal([own if isinstance(own, int) else usual for own, usual in sizes])}
    return {SOURCE_TOKENS if SOURCE_TOKENS in specs else TOKENS: rng.integers(0, vocabulary, (1, 16))}

"""One step of decoding through a folder's own ONNX files, fed as an application feeds them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from onnxparity.sides.side import OnnxSide
from onnxparity.tensors.values import Array, Spec, Values

SWITCH, PAST = "use_cache_branch", "past_key_values."
OF_THE_ENCODER = {
    "input_ids": "encoder_input_ids",
    "attention_mask": "encoder_attention_mask",
    "last_hidden_state": "encoder_hidden_states",
}
"""The names that the encoder's inputs and outputs have in front of its decoder."""


@dataclass(frozen=True)
class DecodingStep:
    decoder: OnnxSide
    encoder: OnnxSide | None = None
    uses_cache: bool = False
    """What a merged decoder is told."""

    @property
    def files(self) -> list[OnnxSide]:
        return [file for file in (self.encoder, self.decoder) if file]

    def run(self, feeds: Values, run_file: Callable[[OnnxSide, Values], Values]) -> Values:
        """Run the encoder, if there is one, and then the decoder. Gives the outputs of both."""
        states: Values = {}
        if self.encoder:
            results = run_file(self.encoder, _taken(self.encoder, feeds, OF_THE_ENCODER))
            states = {OF_THE_ENCODER.get(name, name): value for name, value in results.items()}
        caches = {past: states[present] for past, present in cross_caches(states).items()}
        given = self._of_a_merged_decoder(feeds) | feeds | states | caches
        return states | run_file(self.decoder, _taken(self.decoder, given, {}))

    def _of_a_merged_decoder(self, feeds: Values) -> Values:
        """Give the switch, and the empty cache that the first step must be fed although it does not read it."""
        inputs = self.decoder.inputs
        if SWITCH not in inputs:
            return {}
        rows = len(feeds["input_ids"]) if "input_ids" in feeds else 1
        caches = {name: _empty(spec, rows) for name, spec in inputs.items() if name.startswith(PAST)}
        return caches | {SWITCH: switch_of(self.decoder, self.uses_cache)}


def cross_caches(outputs: Iterable[str]) -> dict[str, str]:
    """Find the caches among an encoder's outputs, by the names under which its decoder takes them."""
    return {PAST + name.removeprefix("present."): name for name in outputs if name.startswith("present.")}


def switch_of(decoder: OnnxSide, uses_cache: bool) -> Array:
    spec = decoder.inputs[SWITCH]
    return np.full(() if spec.shape == () else 1, uses_cache, spec.dtype)


def _taken(file: OnnxSide, values: Values, names: dict[str, str]) -> Values:
    """Pick what a file takes. `names` gives the name that an input has among the values, if that is another."""
    inputs = (*file.inputs, *file.model.defaults)
    return {own: values[names.get(own, own)] for own in inputs if names.get(own, own) in values}


def _empty(spec: Spec, rows: int) -> Array:
    """Make a cache whose free sizes are zero, but for the first, which is the batch's."""
    sizes = [size if isinstance(size, int) else 0 for size in spec.shape or (None,) * 4]
    sizes[0] = sizes[0] or rows
    return np.zeros(sizes, spec.dtype)

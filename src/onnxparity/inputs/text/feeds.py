"""The masks, positions, caches and flags that go with some tokens, under the names that Transformers gives them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Array, Spec, Values, cast

TOKENS, MASK, LOGITS, SWITCH = "input_ids", "attention_mask", "logits", "use_cache_branch"
FEATURES = {"input_features", "input_values"}
PAST, PRESENT = "past_key_values.", "present."
SOURCE_TOKENS, SOURCE_MASK, SOURCE_STATES = "encoder_input_ids", "encoder_attention_mask", "encoder_hidden_states"
_STATE = re.compile(r"past(\.\d+\.(conv|recurrent)|_(conv|recurrent)\.\d+)")
"""What a convolution or a linear attention carries, as onnxruntime-genai and transformers.js name it."""


def has_cache(names: Iterable[str]) -> bool:
    return any(name.startswith(PAST) for name in names)


def carried(outputs: Values) -> Values:
    """Pick the caches and states from a step's outputs, under the names by which the next step takes them."""
    presents = {name.removeprefix("present"): each for name, each in outputs.items() if name.startswith("present")}
    return {
        f"past{rest}" if _STATE.fullmatch(f"past{rest}") else PAST + rest[1:]: each for rest, each in presents.items()
    }


def as_exported(outputs: Iterable[str]) -> dict[str, str]:
    """Give the cache that a Transformers decoder returns the names that its exports have for it."""
    matches = filter(None, (re.fullmatch(r"(?:past_key_values|cache)\.(\d+)\.([01])", name) for name in outputs))
    return {match[0]: f"{PRESENT}{match[1]}.{('key', 'value')[int(match[2])]}" for match in matches}


def has_tokens(sample: Values) -> bool:
    """Say whether a sample has tokens, with any mask and cache in the usual form."""
    ranks = {
        name: 4 if name.startswith(PAST) else 2 for name in sample if name.startswith(PAST) or name in (TOKENS, MASK)
    }
    return TOKENS in sample and all(getattr(sample[name], "ndim", None) == rank for name, rank in ranks.items())


def cached_length(sample: Values) -> int:
    own = (value for name, value in sample.items() if name.startswith(PAST) and ".encoder." not in name)
    return next((value.shape[-2] for value in own), 0)


def completed(given: Values, wanted: Mapping[str, Spec], head_size: int | None = None) -> Values:
    """Add the wanted inputs that follow from the tokens. A cache that is not given is empty."""
    rows, length = given[TOKENS].shape
    past = cached_length(given)
    mask = given.get(MASK, np.ones((rows, past + length), np.int64))
    made = {
        MASK: mask,
        "position_ids": np.maximum(mask.cumsum(-1) - 1, 0)[:, -length:],
        "cache_position": np.arange(past, past + length),
        "token_type_ids": np.zeros((rows, length), np.int64),
        SWITCH: np.full(1, past > 0),
    }
    for name in given.keys() & {SOURCE_TOKENS, "input_values"}:
        made[SOURCE_MASK] = np.ones(given[name].shape, np.int64)
    missing = {name: spec for name, spec in wanted.items() if name not in given}
    made |= {name: _empty_cache(name, missing[name], rows, head_size) for name in missing if name.startswith(PAST)}
    made |= {name: _zeros(name, missing[name], rows) for name in missing if _STATE.fullmatch(name)}
    made |= {name: _zeros(name, missing[name], 1) for name in missing if name.endswith("logits_to_keep")}  # keeps all
    return given | {
        name: cast(made[name], spec.dtype or made[name].dtype) for name, spec in missing.items() if name in made
    }


def fitted(given: Values, wanted: Mapping[str, Spec], head_size: int | None = None) -> Values:
    """Give just the wanted inputs, in the wanted types."""
    sample = completed(given, wanted, head_size) if TOKENS in given else given
    return {
        name: cast(sample[name], spec.dtype or sample[name].dtype) for name, spec in wanted.items() if name in sample
    }


def _empty_cache(name: str, spec: Spec, rows: int, head_size: int | None) -> Array:
    _, heads, length, size = spec.shape if spec.shape and len(spec.shape) == 4 else (None,) * 4
    size = size if isinstance(size, int) else head_size
    if not (isinstance(heads, int) and size) or isinstance(length, int):
        raise UsageError(f'cannot make an empty cache for "{name}", which is {spec}: pass its arrays with --inputs')
    return np.zeros((rows, heads, 0, size), np.float32)


def _zeros(name: str, spec: Spec, rows: int) -> Array:
    sizes = [size for size in (spec.shape or ())[1:] if isinstance(size, int)]
    if len(sizes) < len(spec.shape or ()) - 1:
        raise UsageError(f'cannot make a first value for "{name}", which is {spec}: pass its arrays with --inputs')
    return np.zeros((rows, *sizes) if spec.shape else (), np.float32)


def without_padding(trial: Trial) -> Trial:
    """Give the candidate the reference's outputs at padded positions, where no application reads them."""
    mask = trial.sample.get(MASK)
    if trial.has_failed() or not isinstance(mask, np.ndarray) or mask.all():
        return trial

    def overlay(outputs: Values) -> Values:
        return outputs | {
            name: np.where(mask[:, -ours.shape[1] :, None], outputs[name], cast(ours, outputs[name].dtype))
            for name, ours in trial.reference.outputs.items()
            if np.shape(ours) == np.shape(outputs[name]) and np.shape(ours)[:-1] in (mask.shape, (len(mask), 1))
        }

    return trial.with_run(replace(trial.candidate, outcome=overlay(trial.candidate.outputs), overlay=overlay))

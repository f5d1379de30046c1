"""Looking into the containers that PyTorch code passes tensors around in, without importing PyTorch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of a container, in the order in which exporters flatten it; None for anything else."""
    if isinstance(value, Mapping):  # Hugging Face outputs too
        return list(value.items())
    if isinstance(value, (list, tuple)):
        return list(zip(getattr(value, "_fields", range(len(value))), value))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if hasattr(value, "self_attention_cache"):  # a key-value cache of Transformers, for an encoder and a decoder
        layers = zip(value.self_attention_cache, value.cross_attention_cache)
        return list(enumerate((*own[:2], *cross[:2]) for own, cross in layers))
    if hasattr(value, "get_seq_length"):  # one for a decoder alone
        return list(enumerate(layer[:2] for layer in value))
    return None

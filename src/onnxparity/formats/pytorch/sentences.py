"""What a sentence-transformers model does after its Transformer, as its modules.json lists it."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from onnxparity.errors import UsageError


def _weighted(tokens: Any, weights: Any) -> Any:
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def _places(mask: Any) -> Any:
    return mask * torch.arange(1, mask.shape[1] + 1)[:, None]


def _at(tokens: Any, places: Any) -> Any:
    return tokens[torch.arange(len(tokens)), places[:, 0]]


_POOLINGS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "cls": ("cls_token", lambda tokens, mask: tokens[:, 0]),
    "max": ("max_tokens", lambda tokens, mask: tokens.masked_fill(mask == 0, -1e9).amax(1)),
    "mean": ("mean_tokens", _weighted),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda tokens, mask: _weighted(tokens, mask) * mask.sum(1).sqrt()),
    "weightedmean": ("weightedmean_tokens", lambda tokens, mask: _weighted(tokens, _places(mask))),
    "lasttoken": ("lasttoken", lambda tokens, mask: _at(tokens, _places(mask).argmax(1))),
}
"""Each with the name of its flag in older configurations, and in the order in which those join their results."""


class SentenceHead(torch.nn.Module):
    """From the embeddings of the tokens to that of the sentence."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._modes: list[str] = []
        self.steps = torch.nn.Sequential()
        for entry in json.loads((folder / "modules.json").read_bytes())[1:]:
            kind, place = entry["type"].rpartition(".")[2], folder / entry["path"]
            if kind == "Pooling":
                self._modes = _modes(json.loads((place / "config.json").read_bytes()))
            elif kind in ("Dense", "Normalize"):
                self.steps.append(_dense(place) if kind == "Dense" else Normalize())
            else:
                raise UsageError(f"its modules.json has a {kind}: build the model in a script, as model.py:build")

    def forward(self, tokens: Any, mask: Any) -> Any:
        weights = mask[..., None].to(tokens.dtype)
        return self.steps(torch.cat([_POOLINGS[mode][1](tokens, weights) for mode in self._modes], 1))


class Normalize(torch.nn.Module):
    def forward(self, embedding: Any) -> Any:
        return torch.nn.functional.normalize(embedding, dim=1)


def _modes(settings: dict[str, Any]) -> list[str]:
    if named := settings.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    return [mode for mode, (flag, _) in _POOLINGS.items() if settings.get(f"pooling_mode_{flag}")]


def _dense(folder: Path) -> torch.nn.Module:
    settings, weights = json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
    linear = torch.nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    linear.load_state_dict({name.partition(".")[2]: weight for name, weight in weights.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, settings["activation_function"].rpartition(".")[2])())

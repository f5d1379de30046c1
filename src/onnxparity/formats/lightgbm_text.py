"""The model.txt that LightGBM's `save_model` writes."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any

from onnxparity.errors import UsageError
from onnxparity.formats import Format


def _load(path: str, trust: bool) -> Any:
    text = Path(path).read_text("utf-8-sig", "replace")
    if not text.startswith("tree\n") or "\nend of trees" not in text:  # LightGBM aborts on a file that is cut off
        raise UsageError("it is no whole model from LightGBM's save_model")
    return import_module("lightgbm").Booster(model_str=text)


FORMAT = Format(
    "lightgbm",
    (".txt",),
    _load,
    {"lightgbm": "lightgbm"},
    loading='import lightgbm\n\nmodel = lightgbm.Booster(model_str=open(path, encoding="utf-8-sig").read())',
)

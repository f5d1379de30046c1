"""PyTorch modules: calling one, recording its operations, and exporting it."""

from __future__ import annotations

from typing import Any

from onnxparity.formats import Format, is_a


def _load(path: str, trust: bool) -> Any:
    from onnxparity.formats.pytorch.probe import load_program

    return load_program(path)


def _probe(module: Any) -> Any:
    from onnxparity.formats.pytorch.probe import ModuleProbe

    return ModuleProbe(module)


FORMAT = Format(
    "torch",
    (".pt", ".pt2", ".pth", ".torchscript"),
    _load,
    {"torch": "torch"},
    holds_pickles=True,
    claims=lambda program: is_a(program, "torch.", "Module", "ExportedProgram"),
    probe=_probe,
)

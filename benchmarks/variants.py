"""The clean twins of the published models, each rewritten once."""

import sys
from pathlib import Path

import onnx
from published import CACHE

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rewrites import REWRITES


def twin(published, rewrite):
    path = CACHE / f"{published.name}.{rewrite}.onnx"
    if not path.exists():
        onnx.save(REWRITES[rewrite](onnx.load(published.path())), path)
    return path

import os
from pathlib import Path

import pytest
from helpers import chain, saved
from hypothesis import settings

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")

pytest_plugins = ["pytester", "upstream"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unruly(monkeypatch):
    """Installs the runtime `@unruly`, and gives a model with a Cos for it to meet."""
    folder = Path(__file__).parent / "plugin"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
    return saved(chain("a = Sin(x) b = Abs(a) c = Cos(b) d = Neg(c) y = Tanh(d)"), "model.onnx")

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import chain, needs, saved
from hypothesis import settings

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")

pytest_plugins = ["pytester", "upstream"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def web_modules(tmp_path_factory):
    needs(shutil.which("npm"), "there is no npm on the PATH")
    folder = tmp_path_factory.mktemp("web")
    install = [
        "npm",
        "install",
        "--ignore-scripts",
        "--no-audit",
        "--no-fund",
        "onnxruntime-web@1.31.1",
        "webgpu@0.6.2",
    ]
    subprocess.run([*install, "--prefix", folder], check=True, capture_output=True)
    return folder / "node_modules"


@pytest.fixture
def web(web_modules, monkeypatch):
    """Installs onnxruntime-web where Node finds it."""
    monkeypatch.setenv("NODE_PATH", str(web_modules))


@pytest.fixture
def webgpu():
    needs("VK_ICD_FILENAMES" in os.environ, "there is no software GPU: .ci/devices sets one up")


@pytest.fixture
def arm():
    needs(shutil.which("arm-python"), "there is no Arm Python: .ci/devices sets one up")


@pytest.fixture
def unruly(monkeypatch):
    """Installs the runtime `@unruly`, and gives a model with a Cos for it to meet."""
    folder = Path(__file__).parent / "plugin"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep if "PYTHONPATH" in os.environ else None)
    return saved(chain("a = Sin(x) b = Abs(a) c = Cos(b) d = Neg(c) y = Tanh(d)"), "model.onnx")

"""A real MLServer on loopback, with its default metadata, which lists no inputs and no outputs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import chain, model, normal, only_finding, repro, saved
from test_triton import free_port, wait_until_ready

from onnxparity import UsageError, check, compare

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform == "win32" or sys.version_info >= (3, 13), reason="MLServer needs Unix, and Python 3.12 at most"
    ),
    pytest.mark.xdist_group("mlserver"),
]

BACKENDS = Path(__file__).parent / "backends"
SUMS = "(float[batch,3] x) => (float[batch] y) { y = %s<keepdims=0, axes=[1]>(x) }"
TOTAL = "(float[4,3] x) => (float y) { y = %s<keepdims=0>(x) }"
HALVES = "(float16[batch,3] x) => (float16[batch,3] y) { y = %s(x) }"
WORDS = "(string[batch,2] x) => (string[batch,2] y) { y = Gather<axis=1>(x, order) }"
RIGHT_AND_WRONG = {
    "sums": (model(SUMS % "ReduceMean"), model(SUMS % "ReduceMax")),
    "total": (model(TOTAL % "ReduceMean"), model(TOTAL % "ReduceMax")),
    "halves": (model(HALVES % "Neg"), model(HALVES % "Abs")),
    "words": (model(WORDS, order=[1, 0]), model(WORDS, order=[0, 1])),
}
MIXING = chain("y = Softmax<axis=0>(x)", "batch,3")


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlserver")
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    install = ["install", "-q", "--no-compile", "--no-deps", "-r", BACKENDS / "mlserver.txt"]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)

    models = folder / "models"
    for name, proto in ({name: pair[0] for name, pair in RIGHT_AND_WRONG.items()} | {"mixing": MIXING}).items():
        (models / name).mkdir(parents=True)
        onnx.save(proto, models / name / "model.onnx")
        shutil.copy(BACKENDS / "mlserver_runtime.py", models / name)
        settings = {"name": name, "implementation": "mlserver_runtime.Runtime", "parameters": {"uri": "model.onnx"}}
        (models / name / "model-settings.json").write_text(json.dumps(settings))
    ports = {kind: free_port() for kind in ("http", "grpc", "metrics")}
    settings = {"host": "127.0.0.1", "parallel_workers": 0} | {f"{kind}_port": port for kind, port in ports.items()}
    (models / "settings.json").write_text(json.dumps(settings))

    command, environment = [folder / "venv/bin/mlserver", "start", models], os.environ | {"PYTHONPATH": ""}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            for name in [*RIGHT_AND_WRONG, "mixing"]:
                wait_until_ready(server, ports["http"], folder / "log", f"models/{name}")
            yield ports
        finally:
            server.terminate()


@pytest.fixture(params=["http", "grpc"])
def url(request, ports):
    return f"{request.param}://127.0.0.1:{ports[request.param]}/v2/models"


@pytest.mark.parametrize("name", RIGHT_AND_WRONG)
def test_the_right_file_passes_and_the_wrong_one_is_reproduced(url, name):
    right, wrong = RIGHT_AND_WRONG[name]
    for result in (compare(right, f"{url}/{name}"), compare(f"{url}/{name}", right)):
        assert result.ok, result
    assert compare(saved(wrong, "model.onnx"), f"{url}/{name}", repro="repro").verdict == "different"
    assert "127.0.0.1" in Path("repro/repro.py").read_text() and repro() == 1
    saved(right, "model.onnx")
    assert repro() == 0


def test_nan_goes_there_and_back(ports):
    url = f"http://127.0.0.1:{ports['http']}/v2/models"  # over gRPC, MLServer itself fails on a NaN in an output
    inputs = {"x": np.array([[np.nan, 1, -2], [3, 4, np.nan]], np.float16)}
    right, wrong = RIGHT_AND_WRONG["halves"]
    assert compare(right, f"{url}/halves", inputs).verdict == "identical"
    assert compare(saved(wrong, "model.onnx"), f"{url}/halves", inputs, repro="repro").verdict == "different"
    assert repro() == 1
    saved(right, "model.onnx")
    assert repro() == 0


def test_without_a_file_the_inputs_give_the_signature(url):
    inputs = {"x": normal(4, 3)}
    assert check(f"{url}/sums", inputs, batch_axis=0).ok
    only_finding(check(f"{url}/mixing", inputs, batch_axis=0), "batch-dependence")
    assert compare(lambda x: x.mean(1), f"{url}/sums", inputs).ok
    assert compare(f"{url}/sums", lambda x: x.max(1), inputs).verdict == "different"
    with pytest.raises(UsageError, match="lists no inputs: pass them with --inputs"):
        check(f"{url}/sums")


def test_the_file_gives_the_batch_axis_and_the_place(url):
    assert only_finding(compare(MIXING, f"{url}/mixing"), "batch-dependence").reference_nodes == ["y"]


def test_other_names(url):
    renamed = model("(float[batch,3] rows) => (float[batch] means) { means = ReduceMean<keepdims=0, axes=[1]>(rows) }")
    assert compare(renamed, f"{url}/sums").verdict == "crashed"
    assert compare(renamed, f"{url}/sums", map={"rows": "x"}).ok
    assert compare(f"{url}/sums", renamed, map={"x": "rows"}).ok

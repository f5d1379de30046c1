"""Crashes and hangs are results; runtimes come from other packages and other environments."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import CASES, chain, normal, only_finding, saved

from onnxparity import UsageError, check, compare, dump

X = {"x": normal(4, 8)}


@pytest.fixture
def path(monkeypatch):
    folder = Path(__file__).parent / "plugin"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return saved(chain("a = Sin(x) b = Abs(a) c = Cos(b) d = Neg(c) y = Tanh(d)"), "model.onnx")


def test_a_runtime_by_entry_point(path):
    result = compare(path, f"{path}@unruly:does=nothing", X)
    assert result.ok and "unruly 1.0" in result.versions.values()


@pytest.mark.parametrize(
    ("does", "message"), [("kill", "SIGKILL"), ("abort", "assertion failed in cos_kernel"), ("hang", "no answer in")]
)
def test_a_worker_that_dies_or_hangs_is_narrowed_to_its_node(path, does, message):
    result = compare(path, f"{path}@unruly:does={does}", X, timeout=4 if does == "hang" else 60)
    finding = only_finding(result, "runtime-kernel", "crashed")
    assert finding.candidate_nodes == ["c"] and message in finding.details[0]


def test_check_and_dump_survive_it_too(path):
    result = check(f"{path}@unruly:does=kill", X)
    assert result.verdict == "crashed" and result.findings[0].candidate_nodes == ["c"]
    assert list(dump(f"{path}@unruly:does=kill", X).missing) == ["c", "d", "y"]


def test_nondeterminism(path):
    for result in (check(f"{path}@unruly:does=wobble", X), compare(path, f"{path}@unruly:does=wobble", X)):
        assert only_finding(result, "nondeterminism").candidate_nodes == ["c"]


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    """An environment with only ONNX Runtime 1.20.1 and what it needs."""
    folder = tmp_path_factory.mktemp("old")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin/python"
    install = ["install", "-q", "--no-deps", "--no-compile", "onnxruntime==1.20.1", "numpy<2.3"]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    return python


def test_two_releases_of_onnx_runtime(old_python):
    path = CASES / "graphs/clean_fp16/before.onnx"
    result = compare(f"{path}@ort:python={old_python}", path)
    assert result.ok and "onnxruntime 1.20.1" in result.versions.values()

    folder = CASES / "runtimes/ort_int_reciprocal_mul"
    path = folder / "model.onnx"
    result = compare(f"{path}@ort:opt=none", f"{path}@ort:python={old_python}", folder / "inputs.npz")
    finding = only_finding(result, "runtime-optimization", "crashed")
    assert finding.passes == ["DivMulFusion"] and "n17" in finding.candidate_nodes and "SIGSEGV" in finding.details[0]

    with pytest.raises(UsageError, match="needs openvino, which is not installed in the environment"):
        check(f"{path}@openvino:python={old_python}")


def test_a_library_of_custom_operators():
    import onnxruntime_extensions

    proto = chain("t = Sin(x) n, y = ai.onnx.contrib.NegPos(t)")
    proto.opset_import.add(domain="ai.onnx.contrib", version=1)
    with pytest.raises(UsageError, match="library=PATH"):
        check(proto, X)
    side = f"{saved(proto, 'custom.onnx')}@ort:library={onnxruntime_extensions.get_library_path()}"
    assert compare(chain("t = Sin(x) y = Relu(t)"), side, X).ok
    assert only_finding(compare(side, chain("t = Cos(x) y = Relu(t)"), X), "graph-rewrite").candidate_nodes == ["t"]

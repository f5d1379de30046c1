"""`optimize`, with the real optimizers."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import upstream
from google.protobuf.message import EncodeError
from helpers import CASES, case, chain, normal, operators, report_of, run, saved

from onnxparity import compare
from onnxparity.repair.optimizer_tools import OnnxOptimizer

MADE_BY_A_PASS = [path.parent.name for path in sorted(CASES.rglob("case.json")) if "made_by_pass" in path.read_text()]
FOLDABLE = chain("a = Identity(x) b = Transpose<perm=[1,0]>(a) c = Transpose<perm=[1,0]>(b) y = Tanh(c)")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=upstream.relies_on(name, name.partition("_")[0])) for name in MADE_BY_A_PASS]
)
def test_the_guilty_pass_is_named_and_left_out(name):
    known = case(name)
    tool = name.partition("_")[0]
    code, report = report_of("optimize", "before.onnx", "--with", tool, "-o", "out.onnx", "--inputs", "inputs.npz")
    assert code == 0 and report["optimization"]["passes"] == report["findings"][0]["passes"] == [known["made_by_pass"]]
    onnx.checker.check_model("out.onnx", full_check=True)
    reference = known["args"][1]
    assert compare(reference, reference.replace("before", "out"), "inputs.npz").ok


@pytest.mark.parametrize("tool", ["onnxscript", "onnxoptimizer", "onnxslim", "onnxsim"])
def test_a_sound_optimization_is_kept_whole(tool):
    outcome = run("optimize", saved(FOLDABLE, "in.onnx"), "--with", tool, "-o", "out.onnx")
    assert outcome.code == 0 and "with all its passes" in outcome.text and operators("out.onnx")[-1] == "Tanh"
    assert f"({4 - len(operators('out.onnx'))} saved)" in outcome.text and len(operators("out.onnx")) < 4


@upstream.relies_on("onnxoptimizer_pad_maxpool", "onnxoptimizer")
def test_the_innocent_passes_still_run_and_the_search_finds_the_guilty():
    body = "a = Identity(x) b = Pad(a, pads) y = MaxPool<kernel_shape=[3,3]>(b)"
    saved(chain(body, "1,16,8,8", pads=[0, 0, 1, 1, 0, 0, 1, 1]), "in.onnx")
    np.savez("zeros.npz", x=np.zeros((1, 16, 8, 8), np.float32))
    outcome = run("optimize", "in.onnx", "--with", "onnxoptimizer", "-o", "out.onnx", "--inputs", "zeros.npz")
    assert "without fuse_pad_into_pool" in outcome.text and operators("out.onnx") == ["Pad", "MaxPool"]


def sabotaged(condition, deed):
    """The real onnxoptimizer, but for what it does under this condition."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, sys\n"
        "if any('OnnxOptimizer' in word for word in sys.orig_argv):\n"
        "    import onnxoptimizer\n"
        "    real = onnxoptimizer.optimize\n"
        "    def optimize(model, passes):\n"
        f"        if {condition}: {deed}\n"
        "        return real(model, passes)\n"
        "    onnxoptimizer.optimize = optimize\n"
    )
    arguments = (
        "optimize",
        saved(FOLDABLE, "in.onnx"),
        "--with",
        "onnxoptimizer",
        "-o",
        "out.onnx",
        "--json",
        "r.json",
    )
    path = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
    return run(*arguments, env=os.environ | {"PYTHONPATH": path})


def test_a_pass_that_crashes_is_left_out():
    outcome = sabotaged("'eliminate_identity' in passes", "os.abort()")
    assert outcome.code == 0 and "SIGABRT" in outcome.text and len(operators("out.onnx")) < 4
    assert json.loads(Path("r.json").read_text())["optimization"]["passes"] == ["eliminate_identity"]


def test_a_model_that_fails_is_never_written():
    Path("out.onnx").write_text("the user's")
    outcome = sabotaged("True", "model.graph.node[-1].op_type = 'Erf'")
    assert outcome.code == 1 and "no model was written" in outcome.text and Path("out.onnx").read_text() == "the user's"


def test_refusals():
    np.savez("values.npz", y=normal(4, 8))
    for model, tool, output, message in [
        (saved(FOLDABLE, "in.onnx"), "onnxslim", "in.onnx", "this run reads that file"),
        ("in.onnx", "nonesuch", "out.onnx", "--with takes onnxscript"),
        ("values.npz", "onnxslim", "out.onnx", "takes an ONNX model"),
    ]:
        outcome = run("optimize", model, "--with", tool, "-o", output)
        assert outcome.code == 2 and message in outcome.err


def test_onnxoptimizer_goes_by_file_where_protobuf_cannot_hold_the_model(monkeypatch):
    def too_large(*_):
        raise EncodeError("Failed to serialize proto")

    monkeypatch.setattr("onnxoptimizer.optimize", too_large)
    weighted = chain("a = Identity(x) y = MatMul(a, w)", "4,64", w=normal(64, 64))
    onnx.save(weighted, "large.onnx", save_as_external_data=True)
    OnnxOptimizer().run("large.onnx", "small.onnx", [])
    assert operators("small.onnx") == ["MatMul"] and compare("large.onnx", "small.onnx").verdict == "identical"

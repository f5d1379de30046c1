"""A full disk is one clear message. It is no finding, no row of a sweep, and no bug of ours."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, chain, model, normal, run, saved

from onnxparity import UsageError, compare

SHAPE = "256,256"


def with_room_for(size, *arguments):
    """A limit on the size of files makes a write fail as a full disk does."""
    outcome = run(
        *arguments,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # Python would keep a cut-off .pyc, and fail on it later
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
    )
    assert outcome.code == 2 and not outcome.out and len(outcome.err.splitlines()) == 1, outcome
    return outcome.err


@pytest.mark.parametrize(
    ("proto", "size"),
    [
        pytest.param(chain("y = Neg(x)"), 0, id="the folder"),
        pytest.param(chain("y = Neg(x)"), 50, id="a piece"),
        pytest.param(chain("y = Neg(x)", SHAPE), 10_000, id="inputs"),
        pytest.param(
            model(f"(float[1] x) => (float[{SHAPE}] y) {{ y = Expand(x, to) }}", to=[256, 256]), 10_000, id="outputs"
        ),
        pytest.param(chain("m = ReduceMax(w) y = Add(x, m)", w=normal(256, 256)), 10_000, id="weights"),
    ],
)
def test_the_temporary_folder(proto, size):
    message = with_room_for(size, "dump", saved(proto, "m.onnx"))
    assert "temporary folder" in message and "TMPDIR" in message


@pytest.mark.parametrize("items", [("m.onnx", "m.onnx", "--inputs", "x.npz"), ("--pairs", "pairs.csv")])
def test_a_sweep_stops_and_goes_on_once_there_is_room(items):
    saved(chain("y = Neg(x)", SHAPE), "m.onnx")
    np.savez("x.npz", x=normal(256, 256))
    Path("pairs.csv").write_text("reference,candidate\nm.onnx,m.onnx")
    sweep = ("sweep", *items, "--jsonl", "rows.jsonl")
    assert "temporary folder" in with_room_for(10_000, *sweep)
    assert "1 identical" in run(*sweep).text


def test_the_rows_of_a_sweep():
    path = saved(chain("y = Neg(x)"), "small.onnx")
    np.savez("small.npz", x=normal(4, 8))
    sweep = ("sweep", path, path, "--inputs", "small.npz", "--jsonl", "rows.jsonl")
    assert "cannot write rows.jsonl" in with_room_for(100, *sweep)
    assert "1 identical" in run(*sweep).text


def test_a_failure_beside_a_full_folder_is_not_blamed_on_the_model(monkeypatch):
    Path("m.py").write_text("import os\nbuild = lambda: lambda x: os.abort()")
    with pytest.raises(UsageError, match="SIGABRT"):
        compare(chain("y = Neg(x)"), "m.py")
    full = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: full)
    with pytest.raises(UsageError, match=r"temporary folder .*No space left"):
        compare(chain("y = Neg(x)"), "m.py")


def test_an_output_that_does_not_fit_leaves_the_old_one():
    Path("page.html").write_text("mine")
    report = ROOT / "tests/stored/1/compare.json"
    assert "cannot write page.html" in with_room_for(1000, "show", report, "--html", "page.html")
    assert Path("page.html").read_text() == "mine" and not list(Path().glob(".*"))


def test_the_example_is_written_whole_or_not_at_all():
    assert "inputs.npz" in with_room_for(3000, "example", ".") and not list(Path().iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_device_and_standard_output():
    path = saved(chain("y = Sin(x)"), "m.onnx")
    assert run("check", path, "--json", "/dev/full").err == "error: cannot write /dev/full: No space left on device\n"
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([sys.executable, "-m", "onnxparity", "check", path], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"error: cannot write to standard output: No space left on device\n")

"""The verdict comes first, and a diagnosis that is cut short says so."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import chain, model, normal, only_finding, run, saved, wait_until

from onnxparity import UsageError, compare, progress
from onnxparity.causes import rewrite
from onnxparity.causes.problem import hypothesis
from onnxparity.causes.registry import HYPOTHESES
from onnxparity.evidence.replay import faults

pytestmark = pytest.mark.quick

X = {"x": normal(4, 8)}
SOUND, FAULTY = (
    chain(f"a = {first}(x) b = Neg(a) c = Exp(b) d = Sqrt(c) e = {last}(d) y = Neg(e)")
    for first, last in (("Sin", "Tanh"), ("Cos", "Erf"))
)


def test_with_no_time_the_verdict_and_the_places_are_still_given():
    result = compare(SOUND, FAULTY, X, diagnosis_time=0, fix="fixed.onnx")
    assert (result.verdict, result.unfinished, result.exit_code) == ("different", "out of time", 1)
    assert [(each.cause, each.candidate_nodes) for each in result.findings] == [
        ("unexplained", ["a"]),
        ("unexplained", ["e"]),
    ]
    assert "--diagnosis-time" in result.notes[0] and json.loads(result.to_json())["unfinished"] == "out of time"
    assert not Path("fixed.onnx").exists() and compare(SOUND, FAULTY, X).unfinished is None


def test_the_limit_changes_no_verdict():
    text = "(float[4,8] x) => (int64[4,1] y) {{ {} y = ArgMax<axis=1>(h) }}"
    sides = model(text.format("h = Identity(x)")), model(text.format("t = Add(x, k) h = Sub(t, k)"), k=1.0)
    nearly_tied = np.tile(np.float32([0.1, np.nextafter(np.float32(0.1), np.float32(1))]), (4, 4))
    result = compare(*sides, nearly_tied, diagnosis_time=0)
    assert result.verdict == "equivalent" and result.outputs[0].basis == "tie"
    rounded = chain("h = Mul(x, k) y = Div(h, k)", k=3.0)
    result = compare(chain("y = Identity(x)"), rounded, X, diagnosis_time=0)
    assert result.verdict == "equivalent" and not result.unfinished


def run_out_of_time(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", lambda real=progress.time.monotonic: real() + 1e4)
    progress.check_deadline()


def test_the_causes_that_were_found_in_time_are_kept(monkeypatch):
    @hypothesis("graph-rewrite")
    def in_region(region, problem):
        return run_out_of_time(monkeypatch) if problem.found else rewrite.in_region.test(region, problem)

    monkeypatch.setattr("onnxparity.causes.diagnose.HYPOTHESES", [in_region, *HYPOTHESES])
    result = compare(SOUND, FAULTY, X)
    assert [(each.cause, each.candidate_nodes) for each in result.findings] == [
        ("graph-rewrite", ["a"]),
        ("unexplained", ["e"]),
    ]
    assert result.unfinished and not result.findings[0].fix.verified


def test_an_alignment_that_does_not_end_is_given_up(monkeypatch):
    monkeypatch.setattr(faults, "align", lambda *_: run_out_of_time(monkeypatch))
    result = compare(SOUND, FAULTY, X)
    assert result.unfinished and not only_finding(result, "unexplained").candidate_nodes


def test_accept_never_passes_an_unfinished_diagnosis():
    Path("whole.json").write_text(compare(SOUND, FAULTY, X).to_json())
    assert compare(SOUND, FAULTY, X, accept="whole.json").ok
    unfinished = compare(SOUND, FAULTY, X, accept="whole.json", diagnosis_time=0)
    assert unfinished.exit_code == 1 and not any(each.accepted for each in unfinished.findings)
    Path("part.json").write_text(unfinished.to_json())
    with pytest.raises(UsageError, match="did not finish"):
        compare(SOUND, FAULTY, X, accept="part.json")
    assert "Unfinished" in run("show", "part.json").out


# It differs from the graph on the sample, and then waits in the first experiment that the diagnosis makes.
WAITING = """
import pathlib, time
import numpy as np

def build():
    first = []
    def function(x):
        first.append(x.copy())
        if not np.array_equal(x, first[0]):
            pathlib.Path("waiting").touch()
            time.sleep(600)
        return {}(x)
    return function
"""


@pytest.mark.parametrize(("function", "verdict"), [("np.cos", "different"), ("np.sin", "inconclusive")])
def test_the_verdict_is_printed_before_the_diagnosis_and_ctrl_c_gives_what_is_known(function, verdict, tmp_path):
    Path("m.py").write_text(WAITING.format(function))
    np.savez("x.npz", x=np.abs(normal(1, 3, 8, 8)))
    (scratch := tmp_path / "scratch").mkdir()
    sides = saved(chain("y = Sin(x)", "1,3,8,8"), "m.onnx"), "m.py"
    process = subprocess.Popen(
        [sys.executable, "-m", "onnxparity", "compare", *sides, "--inputs", "x.npz", "--json", "report.json"],
        env=os.environ | {"TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    try:
        wait_until(lambda: Path("waiting").exists() or process.poll() is not None)
        first = process.stdout.readline() if verdict == "different" else ""
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        printed = first + process.stdout.read()
        process.wait(60)
    finally:
        process.kill()
    assert printed.startswith(verdict.upper()) and printed.count(verdict.upper()) == 1 and "Unfinished" in printed
    report = json.loads(Path("report.json").read_text())
    assert (process.wait(), report["verdict"], report["unfinished"]) == (130, verdict, "interrupted")
    assert not list(scratch.glob("onnxparity*"))

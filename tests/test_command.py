"""What the command prints, writes and leaves behind."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import chain, model, normal, report_of, run, saved


def test_the_report_has_the_contracts_keys():
    run("example", ".")
    code, report = report_of("compare", "before.onnx", "after.onnx", "--inputs", "inputs.npz")
    assert (code, report["schema"], report["verdict"]) == (1, 1, "different")
    expected = {"cause": "graph-rewrite", "reference_nodes": ["pad", "pool"], "candidate_nodes": ["pool"]}
    expected |= {"module": None, "passes": []}
    assert report["findings"][0].items() >= expected.items()
    assert report["findings"][0]["fix"]["verified"] is True
    assert report["outputs"][0]["max_error"] > 1000 * report["outputs"][0]["allowance"]


def test_a_generated_trigger_is_saved_and_its_command_replays_it():
    before, after = saved(chain("y = Identity(x)"), "a b.onnx"), saved(chain("y = Min(x, top)", top=5.0), "c.onnx")
    np.savez("quiet.npz", x=normal(4, 8))
    assert run("compare", before, after, "--inputs", "quiet.npz", "--search", "none").code == 0
    code, report = report_of("compare", before, after, "--inputs", "quiet.npz")
    assert code == 1 and "as large" in report["trigger"]["description"]
    assert run(*shlex.split(report["trigger"]["command"])[1:], "--search", "none").code == 1


def test_an_output_never_replaces_an_input():
    path = saved(chain("y = Abs(x)"), "model.onnx")
    np.savez("in.npz", x=normal(4, 8))
    contents = [Path(name).read_bytes() for name in (path, "in.npz")]
    for arguments in (["compare", path, path, "--json", path], ["dump", path, "--inputs", "in.npz", "-o", "in.npz"]):
        outcome = run(*arguments)
        assert outcome.code == 2 and "this run reads that file" in outcome.err
    assert [Path(name).read_bytes() for name in (path, "in.npz")] == contents


def test_a_name_cannot_steer_the_terminal():
    before, after = chain("y = Sin(x)"), chain("y = Cos(x)")
    after.graph.node[0].name = "[bold]\x1b[2J\n<b>"
    outcome = run("compare", saved(before, "a.onnx"), saved(after, "b.onnx"))
    assert "[bold]\\x1b[2J\\n<b>" in outcome.out and "\x1b" not in outcome.out


def test_help_loads_no_runtime():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnxparity", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and imported.isdisjoint({"numpy", "onnx", "onnxruntime"})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_no_worker_and_no_file(number, tmp_path):
    endless = model(
        """(float[1] x) => (float[1] y) { y = Loop(trips, "", x) <body = step (int64 i, bool go, float[1] a)
            => (bool more, float[1] b) { more = Identity(go) b = Sin(a) }> }""",
        trips=np.array(2**60),
    )
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = [sys.executable, "-m", "onnxparity", "compare", saved(endless, "m.onnx"), "m.onnx"]
    process = psutil.Popen(
        command,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a shell's background job ignores SIGINT
    )
    deadline = time.monotonic() + 50
    while sum(worker.cpu_times().user > 1 for worker in process.children()) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    workers = process.children()
    process.send_signal(number)
    _, errors = process.communicate(timeout=20)
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)
    assert "Traceback" not in errors and not list(scratch.glob("onnxparity*"))


def test_a_hang_up_is_ignored_under_nohup():
    hangs_up = "import os, signal, numpy\ndef load_data():\n    os.kill(os.getpid(), signal.SIGHUP)\n"
    Path("data.py").write_text(f"{hangs_up}    yield numpy.ones((4, 8), 'f')")
    arguments = ("dump", saved(chain("y = Neg(x)"), "m.onnx"), "--inputs", "data.py")
    assert run(*arguments, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)).code == 0
    assert run(*arguments, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)).code == 128 + signal.SIGHUP


def test_no_output_goes_where_it_would_spoil_another_or_the_next_run():
    saved(chain("y = Neg(x)"), "m.onnx")
    for folder in ("data", "bug"):
        Path(folder).mkdir()
    np.savez("data/0.npz", x=normal(4, 8))
    assert "take it for a sample" in run("check", "m.onnx", "--inputs", "data", "--json", "data/report.json").err
    assert "two different outputs" in run("check", "m.onnx", "--repro", "bug", "--save-input", "bug/inputs.npz").err

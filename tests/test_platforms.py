"""What must hold on every system. CI runs this file on Linux, and on Windows Python under Wine."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from helpers import CASES, chain, has_ended, model, normal, only_finding, report_of, repro, run, saved, wait_until

from onnxparity import UsageError, compare, dump, system
from onnxparity.runtimes.ort import OnnxRuntime
from onnxparity.workers.process import stop_idle_workers

WINDOWS = sys.platform == "win32"
X = {"x": normal(4, 8)}
EXAMPLE = ("before.onnx", "after.onnx", "--inputs", "inputs.npz")


@pytest.fixture
def scratch(monkeypatch):
    """The temporary folder of this process and of its children. Gives what onnxparity has left there."""
    folder = Path("scratch").absolute()
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return lambda: list(folder.glob("onnxparity-*"))


def started(*arguments):
    return psutil.Popen([sys.executable, "-m", "onnxparity", *map(str, arguments)], stdout=subprocess.DEVNULL)


def pasted(command):
    """The exit code of a command that onnxparity printed, in the system's own shell."""
    ours = f"{system.command_line([sys.executable])} -m {command}"
    return subprocess.run(ours if WINDOWS else ["bash", "-c", ours], shell=WINDOWS, capture_output=True).returncode


def test_each_command_on_the_example(scratch):
    shown = run("example", ".")
    assert shown.code == 0 and "DIFFERENT" in shown.out and "Fix, verified" in shown.out
    code, report = report_of("compare", *EXAMPLE, "--fix", "fixed.onnx", "--repro", "repro", "--html", "page.html")
    assert (code, report["findings"][0]["reference_nodes"]) == (1, ["pad", "pool"])
    assert compare("before.onnx", "fixed.onnx").ok and repro() == 1
    assert "MaxPool" in Path("page.html").read_text("utf-8")
    assert run("check", "before.onnx").code == 0
    assert run("dump", "before.onnx", "--inputs", "inputs.npz", "--name", "*", "-o", "values.npz").code == 0
    assert np.load("values.npz")["padded"].shape == (1, 8, 18, 18)
    wait_until(lambda: not scratch())


def test_mapped_files_go_and_a_model_can_be_replaced_afterwards(scratch):
    """The weights and the values are large enough to be mapped, and the budget so small that pages are handed back."""
    for name, op in (("a", "Tanh"), ("b", "Erf")):
        proto = chain(f"h = MatMul(x, w) t = {op}(h) y = Neg(t)", "1024,1024", w=normal(1024, 1024) / 32)
        onnx.save(proto, f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    for _ in range(2):
        result = compare("a.onnx", "b.onnx", search="none", memory=8 << 20, fix="fixed.onnx")
        assert only_finding(result, "graph-rewrite").candidate_nodes == ["t"] and result.fix.path
        assert compare("a.onnx", "fixed.onnx", search="none").ok
    arrays = dump(chain("y = Neg(x)", "1024,1024")).arrays
    assert np.array_equal(arrays["y"], -arrays["x"])
    del result, arrays
    gc.collect()
    for file in ("a.data", "b.data", "fixed.onnx.data"):
        Path(file).unlink()
    assert not scratch()


@pytest.mark.parametrize(
    ("does", "message"),
    [
        ("segfault", "an access violation (0xC0000005)" if WINDOWS else "SIGSEGV"),
        ("abort", "assertion failed in cos_kernel"),
        ("hang", "no answer in"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_narrowed_to_its_node(unruly, does, message):
    result = compare(unruly, f"{unruly}@unruly:does={does}", X, timeout=8 if does == "hang" else 60)
    finding = only_finding(result, "runtime-kernel", "crashed")
    assert finding.candidate_nodes == ["c"] and message in finding.details[0]


def test_workers_stay_warm_and_a_dead_one_is_replaced():
    stop_idle_workers()
    proto, before = chain("y = Sin(x)"), set(psutil.Process().children(recursive=True))

    def workers():
        assert compare(proto, proto, X).verdict == "identical"
        children = set(psutil.Process().children(recursive=True)) - before
        return {child for child in children if child.cmdline()[-2].endswith(":OnnxRuntime")}

    first = workers()
    assert first and workers() == first
    for worker in [each for each in first if not each.children()]:  # the others only start the real Python
        worker.kill()
    assert workers().isdisjoint(first)


HANGS = """
import os, pathlib, subprocess, sys, time

def build():
    def forward(x):
        child = {}
        pathlib.Path(f"{{os.getpid()}}-{{child}}.pids").touch()
        time.sleep(600)
    return forward
"""
SPAWNS = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)']).pid"


def noted_processes():
    return [int(pid) for file in Path().glob("*.pids") for pid in file.stem.split("-") if pid != "0"]


@pytest.mark.parametrize("child", [SPAWNS, *["os.fork()"] * (not WINDOWS)], ids=lambda code: code[:7])
def test_a_timeout_ends_all_that_the_users_code_started(child):
    Path("hangs.py").write_text(HANGS.format(child))
    with pytest.raises(UsageError, match="no answer in"):
        compare("hangs.py", chain("y = Neg(x)"), X, timeout=3)
    assert len(noted_processes()) >= 2
    wait_until(lambda: all(map(has_ended, noted_processes())))


@pytest.mark.skipif(WINDOWS, reason="nothing forks")
def test_a_forked_child_neither_hides_a_crash_nor_answers():
    program = "import os, time\ndef build():\n    def forward(x):\n        {}\n        return -x\n    return forward\n"
    Path("crashes.py").write_text(program.format("os.abort() if os.fork() else time.sleep(600)"))
    Path("returns.py").write_text(program.format("x = x if os.fork() else x + 1"))
    with pytest.raises(UsageError, match="SIGABRT"):
        compare("crashes.py", chain("y = Neg(x)"), X)
    assert compare("returns.py", chain("y = Neg(x)"), X).verdict == "identical"


def test_a_hung_worker_and_its_child_end_with_a_killed_caller(scratch):
    Path("hangs.py").write_text(HANGS.format(SPAWNS))
    with started("compare", "hangs.py", saved(chain("y = Neg(x)"), "m.onnx")) as caller:
        wait_until(noted_processes)
        assert scratch()
        caller.kill()
    wait_until(lambda: all(map(has_ended, noted_processes())) and not scratch())


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_sweep_has_its_file_to_itself_and_goes_on_after_a_kill(jobs, scratch):
    sides = saved(chain("y = Identity(x)"), "a.onnx"), saved(chain("y = Min(x, top)", top=25.0), "b.onnx")
    Path("data.py").write_text(
        "import os, time, numpy\n"
        "def load_data():\n"
        "    for k in range(30):\n"
        "        while k == 20 and not os.path.exists('go'): time.sleep(0.1)\n"
        "        yield {'x': numpy.full((4, 8), k, 'f')}\n"
    )
    sweep, rows = ("sweep", *sides, "--inputs", "data.py", "--jsonl", "rows.jsonl", "--jobs", jobs), Path("rows.jsonl")
    with started(*sweep) as first:
        wait_until(lambda: rows.exists() and rows.read_bytes().count(b"\n") >= 10)
        second, children = run(*sweep, "--restart"), first.children(recursive=True)
        first.kill()
    assert "another sweep is writing" in second.err
    wait_until(lambda: all(has_ended(child.pid) for child in children))
    wait_until(lambda: not any(files for folder in scratch() for _, _, files in os.walk(folder)))
    with rows.open("a") as file:
        file.write('{"schema":1,"swe')
    Path("go").touch()
    outcome = run(*sweep)
    assert "came from an earlier run" in outcome.text and "26 identical and 4 different" in outcome.text
    assert [json.loads(line)["index"] for line in rows.read_text().splitlines()] == list(range(30))


def test_a_restart_empties_no_input_by_way_of_a_link():
    path = saved(chain("y = Neg(x)"), "m.onnx")
    Path("data").mkdir()
    np.savez("data/0.npz", **X)
    Path("pairs.csv").write_text("reference,candidate,inputs\nm.onnx,m.onnx,data")
    data_set, pairs = (path, path, "--inputs", "data"), ("--pairs", "pairs.csv")
    for number, (items, file) in enumerate([(data_set, path), (data_set, "data/0.npz"), (pairs, "data/0.npz")]):
        content = Path(file).read_bytes()
        os.link(file, f"{number}.jsonl")
        outcome = run("sweep", *items, "--jsonl", f"{number}.jsonl", "--restart")
        assert outcome.code == 2 and "reads that file" in outcome.err and Path(file).read_bytes() == content


def test_replay_commands_survive_the_shell_and_a_double_dash():
    sides = saved(chain("y = Identity(x)"), "-a&b.onnx"), saved(chain("y = Min(x, top)", top=2.0), "it's (2).onnx")
    _, report = report_of("compare", "--search", "none", "--range", "x=0,9", "--", *sides)
    assert pasted(report["trigger"]["command"]) == 1
    Path("my data").mkdir()
    np.savez("my data/0.npz", x=9 * X["x"])
    _, report = report_of("sweep", "--inputs", "my data", "--", *sides)
    assert pasted(report["groups"][0]["command"]) == 1


def test_a_chinese_name_on_a_cp1252_stream(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    before, after = chain("y = Sin(x)"), chain("y = Cos(x)")
    after.graph.node[0].name = "卷积"
    sides = saved(before, "模型.onnx"), saved(after, "b.onnx")
    outcome = run("compare", *sides, "--json", "report.json", "--html", "page.html", "--repro", "repro")
    assert outcome.code == 1 and "Cos \\u5377\\u79ef" in outcome.text
    assert all("卷积" in Path(file).read_text("utf-8") for file in ("report.json", "page.html", "repro/report.md"))
    Path("talks.py").write_text("build = lambda: lambda x: print('卷积') or x.clip(0)", "utf-8")
    assert compare("talks.py", chain("y = Relu(x)"), X).ok


def test_plain_integers_become_int64():
    """numpy 1 makes them int32 on Windows."""
    proto = model("(int64[n] x) => (int64[n] y) { y = Add(x, x) }")
    Path("x.json").write_text('{"x": [1, 2, 3]}')
    Path("twice.py").write_text("build = lambda: lambda x: [2 * int(each) for each in x]")
    for inputs in ("x.json", {"x": [1, 2, 3]}):
        result = compare("twice.py", proto, inputs, search="none")
        assert result.verdict == "identical" and not result.notes
    random = saved(chain("r = RandomNormal<shape=[4,8]>() y = Add(x, r)"), "random.onnx")
    assert compare(random, f"{random}@ort:opt=none").ok


def test_the_passes_are_read_from_onnx_runtimes_log():
    """On Windows, the log is in UTF-16."""
    assert "ConstantFolding" in OnnxRuntime().passes(str(CASES / "graphs/clean_fp16/before.onnx"), {})


def test_a_slow_start_is_no_hang(unruly, monkeypatch):
    Path("slow").mkdir()
    Path("slow/sitecustomize.py").write_text("import time; time.sleep(6)")
    monkeypatch.setenv("PYTHONPATH", str(Path("slow").absolute()), prepend=os.pathsep)
    stop_idle_workers()
    assert compare(unruly, unruly, X, timeout=5).ok


def test_the_files_and_the_exit_code_need_no_reader_of_the_output():
    def code_of(*arguments):
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer, "wb") as unread:
            return subprocess.call([sys.executable, "-m", "onnxparity", *arguments], stdout=unread, stderr=unread)

    path = saved(chain("y = Neg(x)"), "m.onnx")
    np.savez("x.npz", **X)
    assert code_of("compare", path, path, "--json", "compare.json", "--verbose") == 0
    assert code_of("sweep", path, path, "--inputs", "x.npz", "--json", "sweep.json") == 0
    assert code_of("dump", path, "--json", "dump.json") == 0
    assert code_of("show", "compare.json", "--html", "page.html") == 0
    assert code_of("show", "missing.json") == 2
    assert all(Path(name).stat().st_size for name in ("sweep.json", "dump.json", "page.html"))

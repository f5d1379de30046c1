"""Crashes and hangs are results; workers stay warm; runtimes come from other packages and other environments."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from helpers import CASES, chain, has_ended, normal, only_finding, python_with, saved, wait_until

from onnxparity import UsageError, check, compare, dump
from onnxparity.workers import process
from onnxparity.workers.process import stop_idle_workers

X = {"x": normal(4, 8)}


@pytest.fixture
def path(unruly):
    return unruly


def test_a_runtime_by_entry_point(path):
    result = compare(path, f"{path}@unruly:does=nothing", X)
    assert result.ok and "unruly 1.0" in result.versions.values()


def test_check_and_dump_survive_it_too(path):
    result = check(f"{path}@unruly:does=kill", X)
    assert result.verdict == "crashed" and result.findings[0].candidate_nodes == ["c"]
    assert list(dump(f"{path}@unruly:does=kill", X).missing) == ["c", "d", "y"]


def test_nondeterminism(path):
    for result in (check(f"{path}@unruly:does=wobble", X), compare(path, f"{path}@unruly:does=wobble", X)):
        assert only_finding(result, "nondeterminism").candidate_nodes == ["c"]


@pytest.fixture
def workers():
    """Gives the processes started since the test began."""
    stop_idle_workers()
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before


def blamed(operator="Cos"):
    result = compare(chain("t = Sin(x) y = Neg(t)"), chain(f"t = {operator}(x) y = Neg(t)"), X)
    return only_finding(result, "graph-rewrite").candidate_nodes


def test_later_calls_use_the_same_workers(workers, monkeypatch):
    assert blamed() == ["t"]
    first = workers()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "the next test")
    assert blamed("Abs") == ["t"]
    assert first and workers() == first
    stop_idle_workers()
    assert not workers()


def test_a_warm_worker_reads_a_changed_file_anew():
    assert compare(saved(chain("y = Sin(x)"), "a.onnx"), saved(chain("y = Sin(x)"), "b.onnx"), X).ok
    assert compare("a.onnx", saved(chain("y = Cos(x)"), "b.onnx"), X).verdict == "different"


def test_an_idle_worker_holds_no_file_of_its_job(workers):
    before, after = (chain("y = MatMul(x, w)", "256,256", w=normal(256, 256, seed=seed)) for seed in (1, 2))
    assert compare(before, after, search="none").verdict == "different"
    held = [each.path for worker in workers() for each in (*worker.memory_maps(), *worker.open_files())]
    assert held and not [path for path in held if "/onnxparity-" in path and ".so" not in path]


def test_another_environment_gets_other_workers_and_few_are_kept(workers, monkeypatch):
    proto = chain("y = Sin(x)")
    for number in "1234":
        monkeypatch.setenv("SETTING", number)
        assert compare(proto, proto, X, search="none").ok
    assert sorted(worker.environ()["SETTING"] for worker in workers()) == list("223344")


def test_a_setting_for_the_whole_process_stays_with_its_job():
    path, tiny = saved(chain("y = Add(x, x)"), "m.onnx"), {"x": X["x"] * 1e-40}
    flushing = f"{path}@ort:config=session.set_denormal_as_zero:1"
    assert compare(path, path, tiny, search="none").verdict == "identical"
    assert compare(path, flushing, tiny, search="none").verdict != "identical"
    assert compare(path, path, tiny, search="none").verdict == "identical"


def test_a_module_has_a_worker_for_one_job(workers):
    Path("m.py").write_text("import torch\ndef build():\n    return torch.nn.Tanh()\n")
    assert compare("m.py:build", chain("y = Tanh(x)"), X, search="none").ok
    assert [worker.cmdline()[-2].partition(":")[2] for worker in workers()] == ["OnnxRuntime"]


@pytest.mark.parametrize("does", ["kill", "hang"])
def test_no_worker_is_kept_after_a_crash_or_a_hang(path, workers, does):
    path = saved(chain("y = Cos(x)"), path)
    dump(f"{path}@unruly:does=nothing", X)
    assert len(workers()) == 1
    assert check(f"{path}@unruly:does={does}", X, timeout=1 if does == "hang" else 60).verdict == "crashed"
    assert not [worker for worker in workers() if worker.cmdline()[-2].endswith(":Unruly")]


def test_no_worker_is_kept_after_an_interrupt_in_a_request(path, workers):
    assert not dump(f"{path}@unruly:does=nothing", X).missing
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(1)
    try:
        with pytest.raises(KeyboardInterrupt):
            dump(f"{path}@unruly:does=hang", X)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
    assert not workers()


def test_a_death_while_idle_is_no_verdict(workers):
    proto = chain("y = Sin(x)")
    assert compare(proto, proto, X).ok
    killed, frozen = workers()
    killed.kill()
    frozen.suspend()
    assert compare(proto, proto, X).verdict == "identical"
    assert workers().isdisjoint({killed, frozen})


def killed_at(monkeypatch, *numbers):
    """Kills the worker of each of these requests just before it is made. Gives the list of all requests."""
    requests, ask = [], process.Process.ask

    def counted(self, method, *arguments):
        if method not in ("begin_job", "end_job"):
            if len(requests) in numbers:
                self.child._process.kill()
            requests.append(method)
        return ask(self, method, *arguments)

    monkeypatch.setattr(process.Process, "ask", counted)
    return requests


@pytest.mark.parametrize("reference", ["a.onnx", "a.py"])
@pytest.mark.parametrize("operator", ["Sin", "Cos"])
def test_a_worker_that_is_killed_from_outside_changes_no_result(monkeypatch, reference, operator):
    saved(chain("y = Sin(x)"), "a.onnx")
    Path("a.py").write_text("import numpy\ndef build():\n    return lambda x: numpy.sin(x)")
    sides = reference, saved(chain(f"y = {operator}(x)"), "b.onnx")
    calm = compare(*sides, X, search="none")
    requests = killed_at(monkeypatch, *range(0, 60, 5))
    result = compare(*sides, X, search="none")
    assert (result.verdict, result.findings) == (calm.verdict, calm.findings) and len(requests) > 5
    assert any("killed by SIGKILL" in note for note in result.notes)


def test_a_crash_that_comes_on_every_second_call_is_still_one():
    Path("m.py").write_text(
        "import os\ncalls = []\ndef build():\n    return lambda x: os.abort() if calls else calls.append(1) or -x"
    )
    assert compare(chain("y = Neg(x)"), "m.py", X).verdict == "crashed"


def test_threads_share_no_worker():
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(blamed, ["Cos", "Abs", "Tanh"] * 2)) == [["t"]] * 6


def test_a_forked_child_starts_its_own_workers(workers):
    def in_child():
        sys.exit(0 if blamed() == ["t"] and psutil.Process().children() else 1)

    assert blamed() == ["t"]
    ours = workers()
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0 and blamed() == ["t"] and workers() == ours


@pytest.mark.parametrize("ending", ["exits", "killed while idle", "killed in a later job"])
def test_nothing_outlives_the_caller(path, tmp_path, ending):
    program = f"""
import onnxparity
onnxparity.dump("{path}@unruly:does=nothing")
print(flush=True)
if input():
    onnxparity.dump("{path}@unruly:does=hang")
"""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"TMPDIR": str(scratch)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with psutil.Popen([sys.executable, "-c", program], env=environment, **pipes) as caller:
        caller.stdout.readline()
        (worker,) = caller.children()
        if ending == "exits":
            caller.stdin.write(b"\n")
            assert caller.wait(30) == 0 and not worker.is_running()
        else:
            if ending == "killed in a later job":
                caller.stdin.write(b"again\n")
                wait_until(lambda: worker.cwd() == caller.cwd())  # an idle worker is in no job's working folder
                assert list(scratch.glob("onnxparity-*"))
            caller.kill()
    wait_until(lambda: has_ended(worker.pid))
    assert not list(scratch.glob("onnxparity*"))


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    """An environment with only ONNX Runtime 1.20.1 and what it needs."""
    return python_with(tmp_path_factory.mktemp("old"), "onnxruntime==1.20.1", "numpy<2.3")


@pytest.mark.slow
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

"""`record`, and a recording as inputs and as a side."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, blocks, chain, model, normal, report_of, run, saved, wait_until
from hypothesis import given
from hypothesis import strategies as st

from onnxparity import UsageError, check, compare, dump, record
from onnxparity.recordings import manifest
from onnxparity.recordings.calls import Calls
from onnxparity.recordings.writer import Writer

HEAD = """import sys
sys.modules["onnxparity"] = None
import numpy as np, onnxruntime as ort
def x(value): return np.full((1, 4), value, np.float32)
"""
SESSION = HEAD + 'session = ort.InferenceSession("model.onnx")\n'


def doubling(name="model.onnx", factor=2.0):
    return saved(chain("y = Mul(x, k)", "1,4", k=factor), name)


def recorded(program, *options):
    doubling()
    Path("app.py").write_text(program)
    return run("record", "-o", "calls", *options, "--", sys.executable, "app.py")


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def pairs(text="calls"):
    """The first value of each call's input and output."""
    calls = Calls.named(text)
    return [(calls.read(call.inputs)["x"].flat[0], calls.read(call.outputs)["y"].flat[0]) for call in calls]


def written(calls, **more):
    """A recording of (id, x, y), as a device would write it."""
    Path("device").mkdir(exist_ok=True)
    entries = []
    for id, *values in calls:
        entries.append({"model": "m", "id": id})
        for kind, name, value in zip(("inputs", "outputs"), "xy", values, strict=True):
            if value is not None:
                np.float32(value).tofile(f"device/{name}{id}.bin")
                entries[-1][kind] = {name: {"file": f"{name}{id}.bin", "dtype": "float32", "shape": np.shape(value)}}
    Path("device/manifest.json").write_text(json.dumps({"version": 1, "calls": entries, **more}))
    return "device"


def test_every_way_to_call_a_session_is_recorded_and_the_program_is_unchanged():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import builtins; builtins.GREETING = 'hello'")
    Path("app.py").write_text(
        SESSION
        + """
session.run(None, {"x": x(0)})
session.run(output_names=["y"], input_feed={"x": x(1).tolist()})
session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(x(2))})
binding, shared = session.io_binding(), x(3)
binding.bind_input("x", "cpu", 0, np.float32, [1, 4], shared.ctypes.data)
binding.bind_output("y", "cpu", 0, np.float32, [1, 4], shared.ctypes.data)
session.run_with_iobinding(binding)
session.run_with_iobinding(binding)
binding.clear_binding_outputs()
binding.bind_cpu_input("x", later := x(0))
binding.bind_output("y")
later[:] = 7
session.run_with_iobinding(binding)
print(GREETING, sys.argv[1:], binding.copy_outputs_to_cpu()[0][0, 0], input())
sys.exit(5)
"""
    )
    doubling()
    command = ["record", "-o", "calls", "--", sys.executable, "app.py", "-o", "a b"]
    path = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
    outcome = run(*command, env=os.environ | {"PYTHONPATH": path}, input="typed\n")
    assert (outcome.code, outcome.out) == (5, "hello ['-o', 'a b'] 14.0 typed\n")
    assert "6 calls of model.onnx" in outcome.err
    assert pairs() == [(value, 2 * value) for value in (0, 1, 2, 3, 6, 7)]
    assert names_in("calls") == ["manifest.json", "tensors"]


def test_threads_and_child_processes_and_a_model_from_bytes():
    outcome = recorded(
        HEAD
        + """
import multiprocessing, threading
def call(value): ort.InferenceSession(open("model.onnx", "rb").read()).run(None, {"x": x(value)})
if __name__ == "__main__":
    call(0)
    workers = [threading.Thread(target=call, args=[value]) for value in (1, 2)]
    workers += [multiprocessing.get_context(how).Process(target=call, args=[3 + n])
                for n, how in enumerate(multiprocessing.get_all_start_methods()[:2])]
    for worker in workers: worker.start(); worker.join()
"""
    )
    assert outcome.code == 0 and pairs()[:4] == [(0, 0), (1, 2), (2, 4), (3, 6)]
    assert [call.id for call in Calls.named("calls")] == list(range(len(pairs())))
    assert compare("calls", "model.onnx").verdict == "identical"


def test_an_empty_recording_is_an_error_that_says_why_and_spares_an_earlier_one():
    assert recorded(SESSION + 'session.run(None, {"x": x(1)})').code == 0
    outcome = recorded("print('nothing')")
    assert outcome.code == 2 and "no call to ONNX Runtime" in outcome.err
    outcome = recorded(
        SESSION + 'session.run_async(None, {"x": x(1)}, lambda *_: None, None); import time; time.sleep(1)'
    )
    assert outcome.code == 2 and "run_async" in outcome.err
    assert pairs() == [(1, 2)]
    assert recorded(SESSION + 'session.run(None, {"x": x(5)})').code == 0
    assert pairs() == [(5, 10)] and len(names_in("calls/tensors")) == 2


def test_a_folder_with_other_files_is_left_alone():
    Path("calls").mkdir()
    Path("calls/notes.txt").write_text("mine")
    outcome = recorded(SESSION + 'session.run(None, {"x": x(1)})')
    assert outcome.code == 2 and names_in("calls") == ["notes.txt"]
    assert "no shell" in run("record", "-o", "new", "--", "no-such-program").err


@pytest.mark.skipif(sys.platform == "win32", reason="signals to a group are POSIX's")
@pytest.mark.parametrize("number", ["SIGINT", "SIGKILL"])
def test_a_program_that_is_interrupted_or_killed_leaves_a_recording_that_opens(number):
    doubling()
    Path("app.py").write_text(
        SESSION + 'session.run(None, {"x": x(1)}); open("ready", "w"); import time; time.sleep(99)'
    )
    command = [sys.executable, "-m", "onnxparity", "record", "-o", "calls", "--", sys.executable, "app.py"]
    restored = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL, preexec_fn=restored)
    wait_until(Path("ready").exists)
    os.killpg(process.pid, getattr(signal, number))
    assert process.wait() in (130, -9) and pairs() == [(1, 2)]


@given(st.integers(1, 120), st.integers(10_000, 600_000), st.booleans())
def test_a_long_run_keeps_an_even_share_and_its_last_call_under_the_limit(total, limit, repeats):
    with tempfile.TemporaryDirectory() as folder:
        manifest.begin(path := Path(folder))
        writer = Writer(path, limit)
        for number in range(total):
            writer.add("m", {"x": np.full(99, number), "same": np.ones(999 * repeats)}, {"y": np.full(3, -number)})
        done, calls = manifest.finish(path), Calls.named(folder)
        ids, every = [call.id for call in calls], done.kept_one_in.get("m", 1)
        assert pairs(folder) == [(id, -id) for id in ids] and {0, total - 1} <= set(ids)
        assert bool(done.notes("m")) == (len(ids) < total)
        assert len(ids) == 2 or sum(file.stat().st_size for file in path.glob("tensors/*")) <= limit or total == 1
        assert len(ids) < 10 or set(ids) == {*range(0, total, every), *range(total - 8, total)}
        assert len({call.inputs["same"] for call in calls}) == 1


def test_large_tensors_that_differ_in_one_value_are_both_stored():
    manifest.begin(Path("calls"))
    writer, array = Writer(Path("calls"), 1 << 30), np.zeros(1 << 18, np.uint8)
    for value in (0, 1, 0):
        array[5] = value
        writer.add("m", {"x": array}, {})
    manifest.finish(Path("calls"))
    calls = Calls.named("calls")
    assert [calls.read(call.inputs)["x"][5] for call in calls] == [0, 1, 0] and len(names_in("calls/tensors")) == 2


def test_a_block_in_python_records_sessions_and_modules_and_then_stops():
    import torch

    class Double(torch.nn.Module):
        def forward(self, values):
            return values.mul_(2)

    session, module, before = onnxruntime.InferenceSession(doubling()), Double(), dict(os.environ)
    with record("calls", module):
        session.run(None, {"x": normal(1, 4)})
        module(torch.tensor(normal(1, 4, seed=1)))
    session.run(None, {"x": normal(1, 4)})
    assert os.environ == before and "forward" not in vars(module) and len(pairs("calls#model")) == 1
    assert compare("calls#Double", "model.onnx").verdict == "identical"
    assert compare("calls#Double", doubling("other.onnx", 3.0)).verdict == "different"
    with pytest.raises(UsageError, match="no call"), record("empty"):
        pass


def test_each_command_takes_the_calls_of_the_matching_model():
    for folder, part, factor in (("a", "one", 2.0), ("a", "two", 3.0), ("b", "two", 3.0)):
        Path(folder, part).mkdir(parents=True)
        doubling(f"{folder}/{part}/model.onnx", factor)
    saved(chain("c = Min(x, top) y = Mul(c, k)", "1,4", k=3.0, top=12.5), "b/two/clipped.onnx")
    with record("calls"):
        for part, values in (("one", [1]), ("two", range(10, 15))):
            session = onnxruntime.InferenceSession(f"a/{part}/model.onnx")
            for value in values:
                session.run(None, {"x": np.full((1, 4), value, np.float32)})
    assert compare("calls", "b/two/model.onnx").coverage.samples == 5
    assert check("b/two/model.onnx", "calls", search="none").coverage.samples == 5
    assert dump("b/two/model.onnx", "calls#two#3").arrays["y"][0, 0] == 39
    assert compare("a/two/model.onnx", "b/two/clipped.onnx", "calls").findings[0].call == 3
    assert compare("calls#two", "b/two/clipped.onnx").findings[0].call == 3
    code, report = report_of("sweep", "calls#two", "b/two/clipped.onnx")
    assert code == 1 and report["verdicts"] == {"identical": 3, "different": 2}
    assert report["groups"][0]["command"].endswith("model.onnx#4'")
    with pytest.raises(UsageError, match="choose one, as in calls#a/one/model"):
        compare("calls", doubling("other.onnx"))


def test_answers_pair_with_samples_by_id_and_a_missing_one_is_no_pass():
    Path("samples").mkdir()
    samples = {name: normal(1, 4, seed=seed) for seed, name in enumerate(["cat", "dog", "owl"])}
    for name, x in samples.items():
        np.savez(f"samples/{name}.npz", x=x)
    answers = [(name, None, 2 * x) for name, x in reversed(samples.items())]
    assert compare(doubling(), written(answers), "samples").verdict == "identical"
    assert compare("model.onnx", written(answers[:2]), "samples").verdict == "inconclusive"
    assert compare("model.onnx", written([("cat", None, 2 * samples["dog"]), *answers[:2]]), "samples").exit_code == 1
    with pytest.raises(UsageError, match="answers none"):
        compare("model.onnx", written([("fox", None, samples["cat"])]), "samples")


def test_a_stated_precision_explains_rounding_and_no_more():
    x, w = normal(16, 32), normal(32, 32, seed=1)
    saved(model("(float[16,32] x) => (float[16,32] y) { y = MatMul(x, w) }", w=w), "model.onnx")
    y = np.float16(np.float32(np.float16(x)) @ np.float32(np.float16(w)))
    assert compare("model.onnx", written([(0, x, y)])).verdict == "different"
    assert compare("model.onnx", written([(0, x, y)], precision="float16")).verdict == "equivalent"
    assert compare("model.onnx", written([(0, x, y * 1.04)], precision="float16")).verdict == "different"


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("]}}}]}", "]", "cut off"),
        ('"x0.bin"', '"../model.onnx"', "outside"),
        ('"x0.bin"', json.dumps(sys.executable), "outside"),
        ('"x0.bin"', '"gone.bin"', "missing"),
        ("[1, 4]", "[99999999999, 99999999999]", "has 16 bytes"),
        ("[1, 4]", "[-1, -4]", "has 16 bytes"),
        ('"float32"', '"object"', "the type 'object'"),
        ('"version": 1', '"version": 2', "later release"),
        ('"id": 0,', "", "not a recording's manifest"),
    ],
)
def test_a_bad_manifest_gets_a_clear_error(old, new, told):
    path = Path(written([(0, normal(1, 4), 2 * normal(1, 4))]), "manifest.json")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UsageError, match=told):
        compare(doubling(), "device")


def test_the_stored_recording_of_version_1_opens():
    stored = ROOT / "tests/stored/1/recording"
    result = compare(stored, doubling())
    assert result.verdict == "identical" and result.coverage.samples == 3
    assert compare(stored, doubling(factor=2.1)).verdict == "different"


def test_the_example_in_c_writes_a_recording():
    if not shutil.which("cc") and "ONNXPARITY_TEST_NO_SKIPS" not in os.environ:
        pytest.skip("there is no C compiler on the PATH")
    Path("record.c").write_text(dict(blocks(ROOT / "docs/recording-format.md"))["c"])
    Path("device").mkdir()
    subprocess.run(["cc", "-Wall", "-Werror", "record.c", "-o", "record"], check=True)
    subprocess.run([Path("record").absolute()], check=True)
    assert compare(doubling(), "device").coverage.samples == 3 and compare("model.onnx", "device").ok
    assert compare(doubling(factor=2.1), "device").verdict == "different"


def test_an_output_that_only_some_calls_have_is_not_left_out_unasked():
    text = "(float[1,4] x) => (float[1,4] a, float[1,4] b) { a = Tanh(x) b = %s(x) }"
    session = onnxruntime.InferenceSession(saved(model(text % "Erf"), "right.onnx"))
    with record("calls"):
        for asked in (None, ["a"], None):
            session.run(asked, {"x": normal(1, 4)})
    wrong = saved(model(text % "Sin"), "wrong.onnx")
    with pytest.raises(UsageError, match='only some of the recorded calls have "b"'):
        compare("calls", wrong)
    assert compare("calls", wrong, outputs="a").ok
    assert compare("right.onnx", wrong, "calls").verdict == "different"

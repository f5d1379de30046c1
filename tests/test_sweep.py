"""`sweep`: grouped, resumable, and the same wherever it runs."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import psutil
import pytest
from helpers import chain, normal, report_of, run, saved, swept, wait_until

from onnxparity.evidence.replay import faults
from onnxparity.tensors.files import write_arrays

SWEEP = ("sweep", "reference.onnx", "candidate.onnx", "--inputs", "data")


def data_set(size):
    """Every fifth sample meets the ceiling and every seventh the floor, and the later ones more so."""
    body = "a = Min(x, top) b = Max(a, low) c = {} y = Tanh(c)"
    saved(chain(body.format("Div(b, k)"), top=100.0, low=-100.0, k=30.0), "reference.onnx")
    saved(chain(body.format("Mul(b, k)"), top=5.0, low=-5.0, k=1 / 30), "candidate.onnx")
    Path("data").mkdir()
    for index in range(size):
        x = normal(4, 8, seed=index).clip(-4, 4)
        x[0, :2] = (6 + index / 10) * (index % 5 == 4), (-6 - index / 10) * (index % 7 == 6)
        np.savez(f"data/{index}.npz", x=x)


def rows(name="rows.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def has_rows(count):
    return lambda: Path("rows.jsonl").exists() and Path("rows.jsonl").read_bytes().count(b"\n") >= count


def started(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.DEVNULL, **options)


def test_failures_are_grouped_and_the_worst_is_diagnosed():
    data_set(36)
    Path("data/36.npz").write_text("damaged")
    outcome = run(*SWEEP, "--jsonl", "rows.jsonl", "--junit", "junit.xml", "--json", "report.json")
    groups = json.loads(Path("report.json").read_text())["groups"]
    assert outcome.code == 1 and "of 37 samples: 25 equivalent, 11 different and 1 error" in outcome.text
    told = [(group["count"], group["finding"]["candidate_nodes"], group["worst"]) for group in groups]
    assert told == [(7, ["a"], "data/34.npz"), (5, ["b"], "data/34.npz")]
    assert "weights-differ" in run(*shlex.split(groups[0]["command"])[1:]).out
    assert [row["name"] for row in rows()] == [f"data/{index}.npz" for index in range(37)]
    (suite,) = ElementTree.parse("junit.xml").getroot()
    assert (len(suite), len(suite.findall("*/failure")), suite.get("errors")) == (37, 11, "1")
    assert run("show", "report.json").out == outcome.out


def test_a_sample_from_a_script_is_saved_for_replay():
    data_set(0)
    Path("load.py").write_text(
        "import numpy\ndef load_data():\n    for k in (1, 9, 7): yield {'x': numpy.full((4, 8), k, 'f')}\n"
    )
    assert "load.py#2" in run(*SWEEP[:-1], "load.py").out
    assert np.load(next(Path().glob("onnxparity-input-*.npz")))["x"].max() == 9


def test_subfolders_are_read_and_a_loader_that_raises_loses_nothing():
    data_set(5)
    Path("data/cats").mkdir()
    Path("data/4.npz").rename("data/cats/4.npz")
    assert "data/cats/4.npz" in run(*SWEEP).out
    script = (
        "import numpy\ndef load_data():\n    for k in (1, 2, 9): yield {'x': numpy.full((4, 8), k, 'f')}\n    1 / 0\n"
    )
    Path("load.py").write_text(script)
    outcome = run(*SWEEP[:-1], "load.py", "--jobs", 2, "--jsonl", "rows.jsonl")
    assert outcome.code == 1 and len(rows()) == 3 and "ZeroDivisionError" in outcome.out


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_sample_whose_name_is_not_utf8(suffix):
    data_set(3)
    write_arrays(Path(os.fsdecode(b"data/caf\xe9's") + suffix), {"x": np.full((4, 8), 9, np.float32)})
    for _ in range(2):
        code, report = report_of(*SWEEP, "--jsonl", "rows.jsonl", "--junit", "junit.xml")
        assert (code, report["verdicts"]) == (1, {"equivalent": 3, "different": 1})
    assert rows()[-1]["name"] == ElementTree.parse("junit.xml").findall(".//testcase")[-1].get("name")
    replay = f"{sys.executable} -m {report['groups'][0]['command']} --json report.json --html page.html"
    assert subprocess.run(["bash", "-c", replay], capture_output=True).returncode == 1


def test_a_model_whose_name_is_not_utf8():
    name = os.fsdecode(b"caf\xe9.onnx")
    onnx.save(chain("y = MatMul(x, w)", "4,64", w=normal(64, 64)), "m.onnx", save_as_external_data=True)
    Path("m.onnx").rename(name)
    np.savez("x.npz", x=normal(4, 64))
    assert report_of("sweep", name, name, "--inputs", "x.npz")[1]["verdicts"] == {"identical": 1}
    assert report_of("check", name)[0] == 0


def test_a_damaged_model_is_one_row():
    data_set(0)
    Path("damaged.onnx").write_bytes(Path("candidate.onnx").read_bytes().replace(b"Tanh", b"T\xff\xfeh"))
    Path("pairs.csv").write_text("reference,candidate\nreference.onnx,damaged.onnx\nreference.onnx,reference.onnx")
    assert "1 error and 1 identical" in run("sweep", "--pairs", "pairs.csv").text


@pytest.mark.parametrize("jobs", [1, 2])
def test_it_goes_on_after_a_kill_with_nothing_lost_or_doubled(jobs, tmp_path):
    data_set(150)
    run(*SWEEP, "--jsonl", "whole.jsonl")
    Path("temp").mkdir()
    with started(
        "onnxparity",
        *SWEEP,
        "--jsonl",
        "rows.jsonl",
        "--jobs",
        jobs,
        env=os.environ | {"TMPDIR": str(tmp_path / "temp")},
    ) as first:
        wait_until(has_rows(20))
        children = psutil.Process(first.pid).children(recursive=True)
        first.kill()
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))
    assert 20 <= len(rows()) < 150 and not list(Path("temp").glob("*/weights"))
    with Path("rows.jsonl").open("a") as file:
        file.write('{"schema":1,"swe')
    assert "came from an earlier run" in run(*SWEEP, "--jsonl", "rows.jsonl", "--jobs", jobs).text
    assert rows() == rows("whole.jsonl")


def test_it_does_not_go_on_from_something_else():
    data_set(3)
    arguments = (*SWEEP, "--jsonl", "rows.jsonl")
    assert run(*arguments).code == 0
    before = Path("rows.jsonl").read_text()
    assert "other sides or options" in run(*arguments, "--atol", "1").err
    np.savez("data/1.npz", x=normal(4, 8, seed=99))
    assert "data/1.npz has changed" in run(*arguments).err and Path("rows.jsonl").read_text() == before
    assert run(*arguments, "--restart").code == 0 and len(rows()) == 3
    Path("notes.txt").write_text("mine")
    assert run(*SWEEP, "--jsonl", "notes.txt").code == 2 and Path("notes.txt").read_text() == "mine"
    assert "take it for a sample" in run(*SWEEP, "--json", "data/report.json").err


SCRIPTS = {
    "side.py": "def build():\n    from parts import negate\n    return negate.run",
    "parts/negate.py": "from .sign import SIGN\ndef run(x):\n    return SIGN * x",
    "parts/sign.py": "SIGN = -1",
    "data.py": "import rows\ndef load_data():\n    yield {'x': rows.X}",
    "rows.py": "import numpy\nX = numpy.eye(4, 8, dtype='f')",
    "metric.py": "import scale\ndef own(*values):\n    return scale.ONE",
    "scale.py": "ONE = 1",
    "labels.txt": "0\n1\n2\n3",
    "pairs.csv": "reference,candidate,inputs\nside.py,m.onnx,data.py",
}


@pytest.mark.parametrize(
    ("items", "files"),
    [
        (["side.py", "m.onnx", "--inputs", "data.py", "--labels", "labels.txt"], ["parts/sign.py", "labels.txt"]),
        (["--pairs", "pairs.csv", "--search", "none"], ["parts/sign.py", "rows.py", "metric.py", "scale.py"]),
    ],
)
def test_it_does_not_go_on_after_an_import_or_a_measure_has_changed(items, files):
    Path("parts").mkdir()
    saved(chain("y = Neg(x)"), "m.onnx")
    for name, text in SCRIPTS.items():
        Path(name).write_text(text)
    arguments = ("sweep", *items, "--metric", "metric.py:own", "--jsonl", "rows.jsonl")
    assert run(*arguments).code == 0
    for name in files:
        Path(name).write_text(SCRIPTS[name] + "0")
        assert "has changed since" in run(*arguments).err
        Path(name).write_text(SCRIPTS[name])
    assert "came from an earlier run" in run(*arguments).text


def test_a_list_of_pairs_as_a_spreadsheet_saves_it():
    Path("zoo").mkdir()
    for name, op in (("tanh", "Tanh"), ("erf", "Erf"), ("<erf> 2", "Erf")):
        saved(chain(f"y = {op}(x)"), f"zoo/{name}.onnx")
    lines = [
        "Reference;Candidate",
        "tanh.onnx;erf.onnx",
        "",
        "tanh.onnx; tanh.onnx@reference",
        "tanh.onnx;<erf> 2.onnx",
        "tanh.onnx;gone.onnx",
        ";",
    ]
    Path("zoo/pairs.csv").write_text("\r\n".join(lines), "utf-8-sig")
    outcome = run("sweep", "--pairs", "zoo/pairs.csv", "--jobs", 2, "--jsonl", "rows.jsonl", "--junit", "junit.xml")
    assert [row["verdict"] for row in rows()] == ["different", "equivalent", "different", "error"]
    assert outcome.code == 1 and outcome.out.count("graph-rewrite") == 2  # one group: in the table, and in full
    assert ElementTree.parse("junit.xml").findall(".//testcase")[2].get("name") == "tanh.onnx vs <erf> 2.onnx"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.onnx,b.onnx", "should name its columns"),
        ("reference,candidate\na@ort:opt=none,threads=1,b", "quote any ','"),
        ("reference,candidate\na.onnx,", "row 2 of pairs.csv has no candidate"),
    ],
)
def test_a_list_that_is_ambiguous(text, message):
    Path("pairs.csv").write_text(text)
    assert message in run("sweep", "--pairs", "pairs.csv").err


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.slow
def test_dask_gives_the_same_rows_though_a_worker_is_killed(tmp_path):
    import distributed

    data_set(150)
    run(*SWEEP, "--jsonl", "local.jsonl")
    port = free_port()
    address, on_loopback = (
        f"tcp://127.0.0.1:{port}",
        ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    )
    Path("elsewhere").mkdir()
    with ExitStack() as cluster:

        def dask(*arguments):
            process = cluster.enter_context(
                started("dask", *arguments, *on_loopback, cwd="elsewhere", stderr=subprocess.DEVNULL)
            )
            cluster.callback(process.kill)
            return process

        dask("scheduler", "--port", port)
        workers = [
            dask("worker", address, "--no-nanny", "--nthreads", 1, "--local-directory", tmp_path) for _ in range(2)
        ]
        with distributed.Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, 120)
        with started("onnxparity", *SWEEP, "--jsonl", "rows.jsonl", "--scheduler", address) as sweep:
            wait_until(has_rows(40))
            assert psutil.Process(workers[0].pid).children() and len(rows()) < 150
            workers[0].send_signal(signal.SIGKILL)
        assert sweep.returncode == 1 and rows() == rows("local.jsonl")
        assert not psutil.Process(workers[1].pid).children()


def test_no_scheduler():
    data_set(1)
    outcome = run(*SWEEP, "--scheduler", f"127.0.0.1:{free_port()}", "--timeout", 1)
    assert outcome.code == 2 and "cannot reach a Dask scheduler" in outcome.err


def gated(first, second):
    """Two branches, each of which shows only on inputs of one sign."""
    return chain(f"p = Relu(x) m = Neg(x) n = Relu(m) a = {first}(p) b = {second}(n) y = Add(a, b)")


def causes_by_row(rows):
    return [[node for finding in row["findings"] for node in finding["candidate_nodes"]] for row in rows]


def test_a_failing_sample_is_first_tested_against_the_known_findings(monkeypatch):
    samples = [{"x": normal(4, 8, seed=seed)} for seed in range(4)]
    samples[2]["x"] *= 0.3
    diagnosed = []
    monkeypatch.setattr(faults, "align", lambda *runs, align=faults.align: diagnosed.append(runs) or align(*runs))
    report, rows = swept(gated("Tanh", "Sin"), gated("Erf", "Sin"), samples)
    assert len(diagnosed) == 2  # the first, and the worst for the report
    assert [row["diagnosed"] for row in rows] == [False] * 4 and causes_by_row(rows) == [["a"]] * 4
    assert len({row["findings"][0]["key"] for row in rows}) == 1 and report["groups"][0]["count"] == 4
    assert "On the same input" in report["groups"][0]["finding"]["details"][0]


def test_a_known_finding_hides_no_new_one_and_is_not_claimed_where_it_does_not_show():
    positive, mixed = np.abs(normal(4, 8)), normal(4, 8)
    samples = [{"x": each} for each in (mixed, positive, -positive, positive * 0, mixed * 2, positive * 2)]
    for order in (samples, samples[::-1]):
        _, rows = swept(gated("Tanh", "Sin"), gated("Erf", "Atan"), order)
        found = causes_by_row(rows if order is samples else rows[::-1])
        assert found == [["a", "b"], ["a"], ["b"], [], ["a", "b"], ["a"]]
        assert sum(not row["diagnosed"] for row in rows) == 5

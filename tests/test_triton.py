"""A real Triton Inference Server on loopback, over HTTP and gRPC."""

import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import onnx
import pytest
from helpers import CASES, ROOT, blocks, model, normal, only_finding, repro, run, saved
from test_triton_config import IN_THE_CORE, PLAIN, negation

from onnxparity import UsageError, check, compare

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or platform.machine() != "x86_64" or sys.version_info >= (3, 13),
        reason="the Triton build on PyPI is for Linux on x86-64, with Python 3.12 at most",
    ),
    pytest.mark.xdist_group("triton"),
]

MIXING = CASES / "serving/gru_time_axis_as_batch/model.onnx"
CLEAN = CASES / "serving/clean_gru_batch_first/model.onnx"
TYPES = {"bool": "BOOL", "string": "STRING", "float16": "FP16", "float": "FP32", "double": "FP64"}
TYPES |= {f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
GRU_TENSORS = (
    'input [{name: "input" data_type: TYPE_FP32 dims: 5}] output [{name: "out" data_type: TYPE_FP32 dims: 200}]'
)
BATCHER = "dynamic_batching { max_queue_delay_microseconds: 50000 }"


def echo():
    inputs, outputs = (", ".join(f"{name}[batch,3] {side}_{name}" for name in TYPES) for side in ("in", "out"))
    return model(f"({inputs}) => ({outputs}) {{ {' '.join(f'out_{name} = Identity(in_{name})' for name in TYPES)} }}")


SUMS = "(float[batch,3] x, float[batch] k) => (float[batch] y) { s = ReduceSum<keepdims=0>(x, axes) y = %s(s, k) }"
SUMS_TENSORS = """input [{name: "x" data_type: TYPE_FP32 dims: 3}, {name: "k" data_type: TYPE_FP32 dims: 1 reshape {}}]
    output [{name: "y" data_type: TYPE_FP32 dims: 1 reshape {}}]"""
GRID = "(float[batch,2,3] x) => (float[batch,2,3] y) { y = Softmax<axis=%d>(x) }"
GRID_TENSORS = """input [{name: "x" data_type: TYPE_FP32 dims: 6 reshape {shape: [2, 3]}}]
    output [{name: "y" data_type: TYPE_FP32 dims: [3, 2] reshape {shape: [2, 3]}}]"""
HALVES = (
    "(float16[batch,3] x, string[batch,3] s) => (float16[batch,3] y, string[batch,3] t) { y = %s(x) t = Identity(s) }"
)


COMMON = "max_batch_size: 16 version_policy { all {} }"


def add_model(folder, name, config, *versions, common=COMMON):
    for number, proto in enumerate(versions, 1):
        (folder / name / str(number)).mkdir(parents=True)
        onnx.save(proto, folder / name / str(number) / "model.onnx")
        shutil.copy(Path(__file__).parent / "backends/triton_model.py", folder / name / str(number) / "model.py")
    backend = 'backend: "python" instance_group [{ kind: KIND_CPU }]'
    (folder / name / "config.pbtxt").write_text(f"{common}\n{backend}\n{config}", encoding="utf-8")


def install(folder):
    """The backend needs numpy 1, so it has an environment of its own."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = ["nvidia-pytriton==0.7.0", "numpy<2", "onnxruntime==1.20.1"]
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-deps", "--no-compile", *packages], check=True)
    (home,) = folder.glob("lib/*/site-packages/pytriton/tritonserver")
    stub = home / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info)
    for program in (shutil.copy(stub, home / "backends/python"), home / "bin/tritonserver"):
        Path(program).chmod(0o755)
    return home


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture(scope="module")
def home(folder):
    return install(folder / "venv")


@contextmanager
def triton(folder, home, models, log, *options):
    """A server of these models. It ends with the processes that it started."""
    command = [home / "bin/tritonserver", f"--model-repository={models}", f"--backend-directory={home}/backends"]
    command += ["--allow-metrics=false", "--backend-config=python,shm-default-byte-size=4194304", *options]
    paths = {"PATH": f"{folder}/venv/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
    with log.open("w") as out:
        server = subprocess.Popen(command, env=os.environ | paths, stdout=out, stderr=out, start_new_session=True)
    try:
        yield server
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def listening(kind, port):
    return [f"--{kind}-address=127.0.0.1", f"--{kind}-port={port}"]


@pytest.fixture(scope="module")
def ports(folder, home):
    models = folder / "models"
    add_model(models, "gru", GRU_TENSORS + BATCHER, onnx.load(MIXING))
    add_model(models, "gru_batch_first", GRU_TENSORS + BATCHER, onnx.load(CLEAN))
    add_model(models, "unbatched", GRU_TENSORS, onnx.load(MIXING), onnx.load(CLEAN))
    entries = [
        f'{side}put [{{name: "{side}_{name}" data_type: TYPE_{code} dims: 3}}]'
        for side in ("in", "out")
        for name, code in TYPES.items()
    ]
    add_model(models, "echo", "\n".join(entries), echo())
    add_model(models, "sums", SUMS_TENSORS + BATCHER, model(SUMS % "Sub", axes=[1]))
    add_model(models, "grid", GRID_TENSORS, model(GRID % 2))
    entries = [
        f'{side}put [{{name: "{a}" data_type: TYPE_FP16 dims: 3}}, {{name: "{b}" data_type: TYPE_STRING dims: 3}}]'
        for side, a, b in (("in", "x", "s"), ("out", "y", "t"))
    ]
    add_model(models, "halves", "\n".join(entries), model(HALVES % "Neg"))

    ports = {"http": free_port(), "grpc": free_port()}
    options = [option for each in ports.items() for option in listening(*each)]
    with triton(folder, home, models, folder / "log", *options, "--exit-timeout-secs=3") as server:
        wait_until_ready(server, ports["http"], folder / "log")
        yield ports


def wait_until_ready(server, port, log, subject="health"):
    deadline = time.monotonic() + 180
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"http://127.0.0.1:{port}/v2/{subject}/ready", trust_env=False).is_success:
                return
        time.sleep(0.3)
    pytest.fail(f"the server did not start:\n{log.read_text()[-3000:]}")


@pytest.fixture(params=["http", "grpc"])
def url(request, ports):
    return f"{request.param}://127.0.0.1:{ports[request.param]}" + "/v2/models" * (request.param == "http")


def test_a_gru_that_reads_the_batch_as_time_mixes_its_callers(url):
    result = check(f"{url}/gru")
    assert "another's answer" in only_finding(result, "batch-dependence").details[0]
    assert result.coverage.merging == "seen"


def test_the_right_gru_is_clean_by_itself_and_against_its_file(url):
    for result in (check(f"{url}/gru_batch_first"), compare(CLEAN, f"{url}/gru_batch_first")):
        assert result.ok and result.coverage.merging == "seen", result
    assert "shows no inner values" in result.notes[0]


def test_the_right_file_against_the_wrong_server(url):
    finding = only_finding(compare(CLEAN, f"{url}/gru"), "batch-dependence")
    assert (finding.at_fault, finding.reference_nodes) == ("candidate", [])


def test_the_servers_own_file_shows_the_place(url):
    assert only_finding(compare(MIXING, f"{url}/gru"), "batch-dependence").reference_nodes == ["/gru/GRU"]


def test_a_reproduction_needs_only_the_server(url):
    assert check(f"{url}/gru", repro="rows").repro.path and repro("rows") == 1
    wrong = onnx.load(CLEAN)
    wrong.graph.node[-1].output[0], name = "inner", wrong.graph.node[-1].output[0]
    wrong.graph.node.append(onnx.helper.make_node("Neg", ["inner"], [name]))
    assert compare(saved(wrong, "model.onnx"), f"{url}/gru_batch_first", repro="repro").repro.path and repro() == 1
    shutil.copy(CLEAN, "model.onnx")
    assert repro() == 0


def test_versions_and_a_server_that_merges_nothing(url):
    assert not check(f"{url}/unbatched/versions/1").ok
    result = check(f"{url}/unbatched/versions/2")
    assert (
        result.ok
        and result.coverage.merging == "not seen"
        and "batcher was not tested" in " ".join(str(result).split())
    )
    for path in ("unbatched/versions/3", "nonesuch"):
        with pytest.raises(UsageError, match="has no model"):
            check(f"{url}/{path}")


def test_every_data_type(url):
    result = compare(echo(), f"{url}/echo")
    assert result.verdict == "identical" and len(result.outputs) == len(TYPES), result


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("sums", model(SUMS % "Sub", axes=[1]), model(SUMS % "Add", axes=[1])),
        ("grid", model(GRID % 2), model(GRID % 1)),
        ("halves", model(HALVES % "Neg"), model(HALVES % "Abs")),
    ],
    ids=["vectors", "a declared reshape", "float16 and strings"],
)
def test_the_right_file_passes_and_the_wrong_one_is_reproduced(url, name, right, wrong):
    result = compare(right, f"{url}/{name}")
    assert result.ok and "batch independence" in result.coverage.checks, result
    result = compare(saved(wrong, "model.onnx"), f"{url}/{name}", repro="repro")
    assert result.verdict == "different" and "127.0.0.1" in Path("repro/repro.py").read_text()
    assert repro() == 1
    saved(right, "model.onnx")
    assert repro() == 0


def test_a_reshaping_server_takes_inputs_in_either_shape(url):
    for shape in ((2,), (2, 1)):
        assert check(f"{url}/sums", {"x": normal(2, 3), "k": normal(*shape)}).ok
    assert compare(lambda x, k: x.sum(1) - k, f"{url}/sums", {"x": normal(2, 3), "k": normal(2)}).ok
    assert compare(lambda x, k: x.sum(1, keepdims=True) - k, f"{url}/sums").ok


def test_a_server_fits_its_own_configuration(folder, url):
    for name in ("sums", "grid"):
        assert check(f"{url}/{name}", triton_config=folder / f"models/{name}/config.pbtxt", search="none").ok
    assert check(f"{url}/sums", triton_config=folder / "models/grid/config.pbtxt", search="none").verdict == "invalid"


def loads(folder, home, text, proto, common=""):
    """Whether Triton loads a model with this configuration, and its log.

    Its Python backend now and then hangs while it drops a model. So each gets a server of its own, and three tries.
    """
    models, log = Path("models").resolve(), Path("log")
    add_model(models, "model", text, proto, common=common)
    for _ in range(3):
        options = [*listening("http", free_port()), "--allow-grpc=false", "--exit-timeout-secs=0"]
        with triton(folder, home, models, log, *options):
            deadline = time.monotonic() + 40
            while time.monotonic() < deadline:
                said = log.read_text(errors="replace")
                if "Started HTTPService" in said or "failed to load all models" in said:
                    return "Started HTTPService" in said, said
                time.sleep(0.1)
    pytest.fail(f"the server neither started nor refused the model:\n{said[-3000:]}")


@pytest.mark.parametrize("case", IN_THE_CORE)
def test_triton_loads_just_the_configurations_that_pass(folder, home, case):
    text, proto, reason = IN_THE_CORE[case]
    is_loaded, said = loads(folder, home, text, proto)
    assert is_loaded == (reason is None), said


def test_triton_refuses_a_byte_order_mark(folder, home):
    assert not loads(folder, home, PLAIN, negation(), common="\N{BYTE ORDER MARK}")[0]


def test_the_commands_in_the_docs(ports):
    shutil.copy(MIXING, "gru.onnx")
    (commands,) = (text for language, text in blocks(ROOT / "docs/serving.md") if language == "sh")
    for kind, port in (("http", 8000), ("grpc", 8001)):
        commands = commands.replace(f"localhost:{port}", f"127.0.0.1:{ports[kind]}")
    for command in commands.splitlines():
        assert "batch-dependence" in run(*command.split()[1:]).out

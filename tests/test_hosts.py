"""`host=`, against a real sshd on the loopback address."""

import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import onnx
import psutil
import pytest
from helpers import chain, needs, normal, only_finding, saved

from onnxparity import UsageError, compare
from onnxparity.workers import host

pytestmark = [pytest.mark.slow, pytest.mark.device, pytest.mark.xdist_group("sshd")]

X = {"x": normal(4, 8)}
WIDE = {"v": normal(8, 512), "w": normal(512, 8) / 16}


@dataclass
class Sshd:
    folder: Path
    process: psutil.Process

    @property
    def left_behind(self):
        return [*(self.folder / "tmp").iterdir(), *self.process.children()]

    def python(self, before=""):
        """An interpreter on the host that first runs some lines of shell."""
        script = Path("python on the host").absolute()
        script.write_text(f'#!/bin/sh\n{before}\nexec {sys.executable} "$@"\n')
        script.chmod(0o755)
        return script


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    needs(shutil.which("sshd"), "there is no sshd on the PATH")
    folder = tmp_path_factory.mktemp("sshd")
    for name in ("tmp", "bin"):
        (folder / name).mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    plugin = Path(__file__).parent / "plugin"
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        f"StrictModes no\nSetEnv TMPDIR={folder}/tmp PYTHONPATH={plugin} HOME={folder}\n"
        'ForceCommand printf "a login script prints this"; eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    (folder / "ssh_config").write_text(
        f"Host closed\n Port 1\nHost *\n HostName 127.0.0.1\n Port {port}\n IdentityFile {folder}/user\n"
        f" UserKnownHostsFile {folder}/known\n StrictHostKeyChecking accept-new\n LogLevel ERROR\n"
    )
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n')
    (folder / "bin/ssh").chmod(0o755)
    with psutil.Popen([Path(shutil.which("sshd")).resolve(), "-D", "-e", "-f", folder / "sshd_config"]) as process:
        while process.poll() is None and not process.net_connections():
            time.sleep(0.05)
        yield Sshd(folder, process)
        process.terminate()


@pytest.fixture
def sshd(server, monkeypatch):
    monkeypatch.setenv("PATH", str(server.folder / "bin"), prepend=os.pathsep)
    yield server
    deadline = time.monotonic() + 10
    while server.left_behind and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not server.left_behind


def remote(path, runtime="ort:", python=sys.executable):
    return f"{path}@{runtime}host=device,python={python}"


def network(name, activation="Tanh"):
    """With its weights in a file of their own."""
    built = chain(f"a = MatMul(x, v) b = {activation}(a) y = MatMul(b, w)", **WIDE)
    onnx.save(built, name, save_as_external_data=True, location=f"{name}.data")
    return name


def test_the_findings_are_those_of_a_local_run_and_each_file_travels_once(sshd, monkeypatch):
    sent, exchange = [], host.Host._exchange
    monkeypatch.setattr(host.Host, "_exchange", lambda *args: sent.extend(args[1]["append"]) or exchange(*args))
    right, wrong = network("right.onnx"), network("wrong one.onnx", "Erf")
    there, here = compare(right, remote(wrong), X, fix="fixed.onnx"), compare(right, wrong, X)
    assert [each.key for each in there.findings] == [each.key for each in here.findings]
    assert only_finding(there, "graph-rewrite").fix.verified and compare(right, "fixed.onnx", X).ok
    whole = [name for name, _ in sent if not name.endswith("/weights")]  # of which only what is new is sent
    assert len(whole) == len(set(whole)) and any(name.endswith("wrong one.onnx.data") for name in whole)
    assert compare(right, remote(right), X).verdict == "identical"


def test_a_reproduction_runs_its_side_on_the_host(sshd):
    result = compare(network("right.onnx"), remote(network("wrong.onnx", "Erf")), X, repro="repro")
    assert result.repro.path and 'on_host("candidate"' in Path("repro/repro.py").read_text()


@pytest.mark.parametrize(("how", "told"), [("segfault", "SIGSEGV"), ("hang", "no answer")])
def test_a_crash_or_a_hang_there_is_the_models(sshd, unruly, how, told):
    result = compare(unruly, remote(unruly, f"unruly:does={how},"), X, timeout=2)
    assert result.verdict == "crashed" and told in str(result)


@pytest.mark.parametrize(
    ("before", "told"),
    [
        ("ulimit -f 8; trap '' XFSZ", "host device: cannot write to"),
        ("echo welcome", "host device: its Python prints 'welcome'"),
        ("exit 127", "host device: its Python exited with status 127"),
        ('set -- -S "$@"', "host device: .* lacks numpy"),
    ],
)
def test_a_host_that_is_full_or_lacks_python_is_an_error(sshd, before, told):
    with pytest.raises(UsageError, match=told):
        compare(network("m.onnx"), remote("m.onnx", python=sshd.python(before)), X)


def test_a_missing_runtime_is_an_error(sshd):
    Path("onnxruntime.py").write_text("raise ModuleNotFoundError(name='onnxruntime')")
    with pytest.raises(UsageError, match=r"needs onnxruntime, which is not installed .* on device"):
        compare(network("m.onnx"), remote("m.onnx", python=sshd.python(f"export PYTHONPATH={Path.cwd()}")), X)


@pytest.mark.parametrize(
    ("name", "told"), [("closed", "connection failed .*refused"), ("-oProxyCommand=id", "no name")]
)
def test_a_host_that_cannot_be_reached_is_an_error(sshd, name, told):
    with pytest.raises(UsageError, match=told):
        compare(saved(chain("y = Tanh(x)"), "m.onnx"), f"m.onnx@ort:host={name}", X)


@pytest.mark.parametrize("calls", [1, 3, 6, 12])
def test_a_dropped_connection_is_never_a_finding(sshd, monkeypatch, calls):
    asked, ask = [], host._Connection.ask

    def dropping(*args):
        asked.append(args)
        if len(asked) == calls:
            for session in sshd.process.children(recursive=True):
                if session.name().startswith("sshd"):
                    session.kill()
        return ask(*args)

    monkeypatch.setattr(host._Connection, "ask", dropping)
    with pytest.raises(UsageError, match="host device: the connection failed or was lost"):
        compare(network("right.onnx"), remote(network("wrong.onnx", "Erf")), X)


def test_a_host_that_goes_silent_is_not_a_model_that_hangs(sshd, monkeypatch):
    monkeypatch.setattr(host, "_SILENCE_SECONDS", 3)
    ask, frozen = host._Connection.ask, []

    def freezing(connection, method, *args):
        if method == "run" and not frozen:
            frozen.extend(each for each in sshd.process.children(recursive=True) if each.name().startswith("sshd"))
            for session in frozen:
                session.suspend()
        return ask(connection, method, *args)

    monkeypatch.setattr(host._Connection, "ask", freezing)
    with pytest.raises(UsageError, match="host device: no answer"):
        compare(network("m.onnx"), remote("m.onnx"), X, timeout=1)
    for session in frozen:
        session.resume()

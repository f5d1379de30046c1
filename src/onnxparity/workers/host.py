"""Workers on another host, through the user's own `ssh`.

One connection runs `on_host.py`, which keeps the job's files in a temporary folder. Each worker has a connection of
its own. Whatever goes wrong with the host itself ends the job, and is never put down to the model.
"""

import errno
import json
import shlex
import shutil
import signal
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

from onnxparity import progress
from onnxparity.errors import RunError, UsageError
from onnxparity.limits import NO_SPINNING
from onnxparity.wording import one_line
from onnxparity.workers.process import BOOTSTRAP, FULL_BYTES, NO_TELEMETRY, DeathError, Launch, Process, Worker
from onnxparity.workers.runtime import external_data

_PACKAGE = Path(__file__).parents[1]
_WORKERS_FILES = ("__init__.py", "errors.py", "version.py", "system/*.py", "workers/*.py", "runtimes/*.*")
_GREETING = b"onnxparity starts here\n"
"""A login script may print before it."""
_SSH_FAILED = 255
_CHUNK = 1 << 20
_SILENCE_SECONDS = 30.0
"""How long a host may take to log in, to take one chunk of a file, or to say that it is still there."""


class HostError(UsageError):
    pass


def interpreter_in_a_shell(python: str | None) -> str:
    python = python or "python3"
    return f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)


class _Connection(Process):
    def __init__(self, host: str, python: str | None, arguments: list[str]) -> None:
        if not (ssh := shutil.which("ssh")):
            raise UsageError("host= needs ssh, and there is none on the PATH")
        variables = [f"{name}={value}" for name, value in (NO_SPINNING | NO_TELEMETRY).items()]
        interpreter = interpreter_in_a_shell(python)
        # The shell outlives Python, so that a crash gives 128 and its signal, and only ssh itself gives 255.
        script = f"echo {_GREETING.decode().strip()}; env {shlex.join(variables)} {interpreter} -B -c "
        script += f"{shlex.join(arguments)}; exit $?"
        super().__init__(Launch.of("", ssh), None, [ssh, "-T", "-o", "BatchMode=yes", "--", host, script])
        self._is_greeted = False

    def greeted(self) -> None:
        with self.talking(_SILENCE_SECONDS):
            while not self._is_greeted:
                self._is_greeted = self.line().endswith(_GREETING)

    def ask(self, method: str, arguments: dict[str, Any], seconds: float) -> Any:
        self.greeted()
        return super().ask(method, arguments, seconds)

    def line(self) -> bytes:
        line, byte = bytearray(), memoryview(bytearray(1))
        while not line.endswith(b"\n"):
            if not self.child.readinto(byte):
                raise EOFError
            line += byte
        return bytes(line)

    def write(self, data: bytes) -> None:
        with self.talking(_SILENCE_SECONDS):
            rest = memoryview(data)
            while rest:
                rest = rest[self.child.write(rest) :]

    def _ending(self, code: int) -> str:
        if code - 128 in set(signal.Signals):
            return f"killed by {signal.Signals(code - 128).name}"
        return super()._ending(code)


class Host:
    """The files of one job on one host."""

    def __init__(self, name: str, python: str | None) -> None:
        if name.startswith("-") or name.split() != [name]:
            raise UsageError(f"host={name} is no name of a host")
        self.name = name
        self._failure: HostError | None = None
        self._lock = threading.Lock()
        self._sent: dict[str, tuple[Path, int]] = {}
        """By its name on the host, each file and how many of its bytes are there."""
        self._folders: dict[Path, int] = {}
        keeper = Path(__file__).with_name("on_host.py").read_bytes()
        self._keeper = _Connection(name, python, [f"import sys; exec(sys.stdin.buffer.read({len(keeper)}))"])
        try:
            self._guarded(self._keeper.greeted)
            self._guarded(lambda: self._keeper.write(keeper))
            own = (file for pattern in _WORKERS_FILES for file in _PACKAGE.glob(pattern) if file.is_file())
            self._folder = self._send(own, _PACKAGE.parent)["folder"]
        except BaseException:
            self._keeper.stop()
            raise

    def start(self, factory: str, python: str | None) -> Process:
        self.raise_failure()
        return _Connection(self.name, python, [BOOTSTRAP, f"{self._folder}/0/onnxparity/__init__.py", factory])

    def copy_of(self, model: Path) -> str:
        """Give the path of a model on the host. It is sent, with its weights, unless it is there already."""
        if (name := self._name_of(model, model.parent)) not in self._sent:
            progress.say(f"sending files to {self.name}")
            self._send([*(model.parent / each for each in external_data(model)), model], model.parent)
        return f"{self._folder}/{name}"

    def check(self) -> None:
        """Raise `HostError` if the host is gone or full."""
        if self._send([], _PACKAGE.parent)["free"] < FULL_BYTES:
            self.fail(FULL)

    def fail(self, reason: str) -> NoReturn:
        self._failure = self._failure or HostError(f"host {self.name}: {one_line(reason)}")
        raise self._failure

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """End the connection, once the files are gone."""
        self._keeper.child.end_input(0 if self._failure else _SILENCE_SECONDS)
        self._keeper.stop()

    def _name_of(self, file: Path, folder: Path) -> str:
        return f"{self._folders.setdefault(folder, len(self._folders))}/{file.relative_to(folder).as_posix()}"

    def _send(self, files: Iterable[Path], folder: Path) -> Any:
        """Send what the host lacks of these files. The job's file of weights only grows, so that is its end."""
        with self._lock:
            wanted = {self._name_of(file, folder): (file, file.stat().st_size) for file in files}
            parts = {
                name: (file, self._sent[name][1] if name in self._sent else 0, size)
                for name, (file, size) in wanted.items()
                if self._sent.get(name) != (file, size)
            }
            gone = [name for name, (file, _) in self._sent.items() if not file.exists()]
            request = {"remove": gone, "append": [(name, end - start) for name, (_, start, end) in parts.items()]}
            reply = self._guarded(lambda: self._exchange(request, parts.values()))
            self._sent = {name: each for name, each in (self._sent | wanted).items() if name not in gone}
            return reply

    def _exchange(self, request: dict[str, Any], parts: Iterable[tuple[Path, int, int]]) -> Any:
        self._keeper.write(json.dumps(request).encode() + b"\n")
        for file, start, end in parts:
            with file.open("rb") as source:
                for place in range(source.seek(start), end, _CHUNK):
                    self._keeper.write(source.read(min(_CHUNK, end - place)))
        with self._keeper.talking(_SILENCE_SECONDS):
            return json.loads(self._keeper.line())

    def _guarded(self, talk: Callable[[], Any]) -> Any:
        self.raise_failure()
        try:
            return talk()
        except DeathError as death:
            self.fail(ended(death))
        except json.JSONDecodeError as error:
            self.fail(f"its Python prints {error.doc.strip()!r} as it starts, and must print nothing")
        except TimeoutError:
            self.fail(f"no answer in {_SILENCE_SECONDS:g} s")


class RemoteWorker(Worker):
    def __init__(self, host: Host, factory: str, python: str | None, folder: Path, timeout: float) -> None:
        self._host, self._python = host, python
        super().__init__(factory, None, folder, timeout, None, reusable=False)

    def _started(self) -> Process:
        return self._host.start(self._launch.factory, self._python)

    def _answer(self, method: str, patience: float, arguments: dict[str, Any]) -> Any:
        self._host.raise_failure()
        if "path" in arguments:
            arguments = arguments | {"path": self._host.copy_of(Path(arguments["path"]))}
        try:
            return super()._answer(method, patience, arguments)
        except RunError as error:
            if isinstance(error, DeathError) and error.code == _SSH_FAILED:
                self._host.fail(ended(error))
            self._host.check()
            raise
        except OSError as error:
            self._host.fail(FULL if error.errno == errno.ENOSPC else str(error))


# What the report says

FULL = "its temporary folder is full: make room there, or set TMPDIR for your logins"


def ended(death: DeathError) -> str:
    last_words = str(death).partition(": ")[2]
    if death.code == _SSH_FAILED:
        return f"the connection failed or was lost{f' ({last_words})' if last_words else ''}"
    return last_words or f"its Python {death}"

"""The caller's handle on a worker, which starts it again after it dies and keeps it warm for the next job."""

import atexit
import errno
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnxparity import progress, system
from onnxparity.errors import RunError, UsageError
from onnxparity.limits import NO_SPINNING
from onnxparity.wording import one_line
from onnxparity.workers.wire import Channel

_log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1] / "__init__.py"
# Loads this package alone. Putting its parent on the path would bring our runtimes into another environment.
BOOTSTRAP = """
import importlib.util, sys
sys.path.pop(0)
spec = importlib.util.spec_from_file_location("onnxparity", sys.argv[1])
sys.modules["onnxparity"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["onnxparity"])
from onnxparity.workers.worker import serve
serve(*sys.argv[2:])
"""

# ONNX Runtime and OpenVINO send usage data unless these are set.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}

# One comparison uses up to six: for each side its own, one with optimizations off, and one for a second opinion.
_MAX_IDLE = 6
# To begin or end a job takes a sound worker milliseconds. One that takes longer than this is replaced.
_HANDOVER_SECONDS = 2.0
# A worker gets this long for its first answer, whatever the timeout. Its imports can take several seconds.
_START_SECONDS = 15
# Compiled code and a `print` fail on a full disk in ways that look like the model's fault. A write that failed leaves
# a few blocks free at most.
FULL_BYTES = 1 << 16


class MissingPackageError(RunError):
    def __init__(self, package: str) -> None:
        super().__init__(f"No module named {package!r}", loading=True)
        self.package = package


class DeathError(RunError):
    def __init__(self, ending: str, code: int) -> None:
        super().__init__(ending, how="died")
        self.code = code


class Launch(NamedTuple):
    """All that makes one worker differ from another, but for its folders."""

    factory: str
    python: str
    environment: dict[str, str]

    @classmethod
    def of(cls, factory: str, python: str | None) -> "Launch":
        environment = NO_SPINNING | os.environ | NO_TELEMETRY
        environment.pop("PYTEST_CURRENT_TEST", None)  # it changes with every test
        # Paths are made absolute, as the next job may have another working folder.
        if python is not None:
            environment.pop("PYTHONPATH", None)
            python = str(Path(found).absolute()) if (found := shutil.which(python)) else python
        elif paths := environment.get("PYTHONPATH"):
            environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths.split(os.pathsep))
        return cls(factory, python or sys.executable, environment)


class Process:
    def __init__(self, launch: Launch, folder: Path | None, command: list[str] | None = None) -> None:
        """`command` starts it in the place of a local Python."""
        self.launch = launch
        self.has_answered = False
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (it lasts as long as the process)
        self._logged = 0
        try:
            self.child = system.Child(
                command or [launch.python, "-c", BOOTSTRAP, str(_PACKAGE), launch.factory, str(folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=launch.environment,
            )
        except OSError as error:
            self._log.close()
            is_folder = Path(launch.python).is_dir()
            reason = "it is a folder, and python= takes the interpreter in it" if is_folder else error.strerror
            raise UsageError(f"cannot start {launch.python}: {reason}") from error
        self.channel = Channel(self.child, self.child, folder)

    def ask(self, method: str, arguments: dict[str, Any], seconds: float) -> Any:
        """The reply. Raises TimeoutError if none comes in time, and `DeathError` if the process dies."""
        self._logged = self._log.tell()
        with self.talking(seconds):
            self.channel.send([method, arguments])
            reply = self.channel.receive()
        self.has_answered = True
        return reply

    @contextmanager
    def talking(self, seconds: float) -> Iterator[None]:
        self.child.deadline = time.monotonic() + seconds
        try:
            yield
        except EOFError:
            code = self.child.wait()
            raise DeathError(self._ending(code), code) from None

    def _ending(self, code: int) -> str:
        ending = f"killed by {crash}" if (crash := self.child.crash(code)) else f"exited with status {code}"
        self._log.seek(self._logged)
        logged = self._log.readall().replace(b"\0", b"")  # on Windows, ONNX Runtime's lines are in UTF-16
        last_words = logged.decode(errors="replace").strip().splitlines()[-2:]
        return f"{ending}: {one_line(' '.join(last_words))}" if last_words else ending

    def agrees_to(self, method: str, **arguments: str) -> bool:
        """Whether it begins or ends a job as asked. If not, it is stopped."""
        agrees = False
        try:
            with suppress(DeathError, OSError):
                if self.child.is_alive() and self.ask(method, arguments, _HANDOVER_SECONDS).get("result"):
                    self._log.truncate(self._log.seek(0))
                    agrees = True
        finally:
            if not agrees:
                self.stop()
        return agrees

    def stop(self) -> None:
        self.child.stop()
        self._log.close()


class _Pool:
    """The processes between jobs, oldest first."""

    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._lock = threading.Lock()

    def take(self, launch: Launch, folder: Path) -> Process | None:
        with suppress(FileNotFoundError):  # a working folder that was deleted can only be inherited
            folders = {"folder": str(folder), "working_folder": str(Path.cwd())}
            while process := self._pop(launch):
                if process.agrees_to("begin_job", **folders):  # so that a death while idle is not put down to a model
                    process.channel.folder = folder
                    return process
        return None

    def _pop(self, launch: Launch) -> Process | None:
        with self._lock:
            for process in reversed(self._idle):
                if process.launch == launch:
                    self._idle.remove(process)
                    return process
        return None

    def keep(self, process: Process) -> None:
        process.channel.own = None
        if process.agrees_to("end_job"):
            with self._lock:
                self._idle.append(process)
            self.shrink_to(_MAX_IDLE)

    def shrink_to(self, size: int) -> None:
        with self._lock:
            while len(self._idle) > size:
                self._idle.pop(0).stop()

    def forget(self) -> None:
        """In a forked child, where a thread that is gone may hold the lock."""
        self._lock = threading.Lock()
        self.shrink_to(0)


_pool = _Pool()
system.after_fork(_pool.forget)


@atexit.register
def stop_idle_workers() -> None:
    """Ends the workers that are kept for later jobs. Those at work go on."""
    _pool.shrink_to(0)


class Worker:
    """One job's use of a process. If `reusable`, the process may come from an earlier job and go on to a later one."""

    def __init__(
        self,
        factory: str,
        python: str | None,
        folder: Path,
        timeout: float,
        own: Callable[[Path], Any] | None,
        *,
        reusable: bool,
    ) -> None:
        self._launch = Launch.of(factory, python)
        self._folder = folder
        self._own = own
        self._timeout = timeout
        # Narrowing a hang down means hanging several times more, on ever smaller parts of the model.
        self._timeout_after_hang = max(timeout / 6, min(timeout, 3))
        self._reusable = reusable
        self._closed = False
        self._crashes: set[int] = set()
        self.passing_deaths: list[str] = []
        """How it ended each time that the same request then went through."""
        self.generation = 0
        """Rises whenever the process goes, and its sessions with it."""
        self._process: Process | None = self._started()

    def _started(self) -> Process:
        warm = _pool.take(self._launch, self._folder) if self._reusable else None
        process = warm or Process(self._launch, self._folder)
        process.channel.own = self._own
        return process

    def call(
        self, method: str, patience: float = 0, prepare: Callable[[], None] = lambda: None, /, **arguments: Any
    ) -> Any:
        """Make a request, and make it again in a new process if that one dies. A death counts only if it comes again.

        `patience` gives it more seconds than a run gets. `prepare` is called before each attempt, to set up what the
        request needs in the process, such as its session.
        """
        prepare()
        try:
            return self._attempt(method, patience, arguments)
        except DeathError as death:
            # A crash that takes several calls to build up would never show on the first call in a new process.
            if death.code in self._crashes:
                raise
            if not system.Child.may_be_from_outside(death.code):
                self._crashes.add(death.code)
            ending = str(death)
        prepare()
        result = self._attempt(method, patience, arguments)
        self.passing_deaths.append(ending)
        return result

    def _attempt(self, method: str, patience: float, arguments: dict[str, Any]) -> Any:
        progress.check_deadline()
        if self._closed:
            raise RunError("the worker was stopped", how="died")
        try:
            return self._answer(method, patience, arguments)
        except RunError as error:  # most are the outcome of an experiment, and reach no report
            _log.debug("%s %s in %s: %s", self._launch.factory.partition(":")[2], error.how, method, error)
            room = shutil.disk_usage(self._folder)
            if room.free < FULL_BYTES < room.total:  # a file system that does not know its size gives zeros
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise

    def _answer(self, method: str, patience: float, arguments: dict[str, Any]) -> Any:
        loading = method != "run"
        try:
            reply = self._ask(method, arguments, max(self._timeout, patience))
        except DeathError as death:
            death.loading = loading
            raise
        except TimeoutError:
            message = f"no answer in {self._timeout:g} s (--timeout sets the limit)"
            self._timeout = self._timeout_after_hang
            raise RunError(message, how="hung", loading=loading) from None
        if "refused" in reply:
            raise UsageError(reply["refused"])
        if reply.get("missing"):
            raise MissingPackageError(reply["missing"])
        if reply.get("full"):
            raise OSError(*reply["full"])
        if "raised" in reply:
            raise RunError(one_line(reply["raised"]), loading=loading, frames=reply["frames"])
        return reply["result"]

    def _ask(self, method: str, arguments: dict[str, Any], seconds: float) -> Any:
        process = self._process = self._process or self._started()
        try:
            return process.ask(method, arguments, seconds if process.has_answered else max(seconds, _START_SECONDS))
        except BaseException:
            # After Ctrl-C too, since the next reply would be this request's. And a model that killed one process may
            # have damaged the memory of the next, so that one is not kept either.
            self._process, self._reusable = None, False
            self.generation += 1
            process.stop()
            raise

    def close(self) -> None:
        self._closed = True
        self.rest()

    def rest(self) -> None:
        """Give up the process, and so its sessions and their memory. A later request takes another."""
        process, self._process = self._process, None
        self.generation += 1
        if process and self._reusable and process.has_answered:  # one that is still starting is not waited for
            _pool.keep(process)
        elif process:
            process.stop()

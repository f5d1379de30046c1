"""The caller's handle on a worker, which starts it again after it dies."""

import os
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxparity
from onnxparity.errors import RunError, UsageError
from onnxparity.limits import NO_SPINNING
from onnxparity.sides.wire import Channel
from onnxparity.wording import one_line

# Loads this package alone. Putting its parent on the path would bring our runtimes into another environment.
_BOOTSTRAP = """
import importlib.util, sys
sys.path.pop(0)
spec = importlib.util.spec_from_file_location("onnxparity", sys.argv[1])
sys.modules["onnxparity"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["onnxparity"])
from onnxparity.sides.worker import serve
serve(*sys.argv[2:])
"""

# ONNX Runtime and OpenVINO send usage data unless these are set.
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}


class MissingPackageError(RunError):
    def __init__(self, package: str) -> None:
        super().__init__(f"No module named {package!r}", loading=True)
        self.package = package


class Worker:
    def __init__(
        self, factory: str, python: str | None, folder: Path, timeout: float, own: Callable[[Path], Any]
    ) -> None:
        self._command = [
            python or sys.executable,
            *("-c", _BOOTSTRAP, onnxparity.__file__, factory, str(folder)),
        ]
        self._folder = folder
        self._own = own
        self._timeout = timeout
        # Narrowing a hang down means hanging several times more, on ever smaller parts of the model.
        self._timeout_after_hang = max(timeout / 6, min(timeout, 3))
        self._log = folder / f"{uuid.uuid4().hex}.log"
        self._is_foreign = python is not None
        self._closed = False
        self.generation = 0
        """Rises whenever the worker dies, and its sessions with it."""
        self._start()

    def _start(self) -> None:
        environment = NO_SPINNING | os.environ | _NO_TELEMETRY
        if self._is_foreign:
            environment.pop("PYTHONPATH", None)
        with self._log.open("ab") as log:
            try:
                # In a session of its own, Ctrl-C reaches only the caller, which then cleans up.
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=environment,
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(f"cannot start {self._command[0]}: {error.strerror}") from error
        assert self._process.stdin and self._process.stdout
        self._channel = Channel(self._process.stdout, self._process.stdin, self._folder, self._own)

    def call(self, method: str, patience: float = 0, /, **arguments: Any) -> Any:
        """`patience` gives this one request more seconds than a run gets."""
        if self._closed:
            raise RunError("the worker was stopped", how="died")
        if self._process.returncode is not None:
            self._start()
        logged = self._log.stat().st_size
        timer = threading.Timer(max(self._timeout, patience), self._process.kill)
        timer.daemon = True
        timer.start()
        try:
            self._channel.send([method, arguments])
            reply = self._channel.receive()
        except (EOFError, BrokenPipeError):
            raise self._death(timer, logged, loading=method != "run") from None
        finally:
            timer.cancel()
        if "refused" in reply:
            raise UsageError(reply["refused"])
        if reply.get("missing"):
            raise MissingPackageError(reply["missing"])
        if "raised" in reply:
            raise RunError(one_line(reply["raised"]), loading=method != "run", frames=reply["frames"])
        return reply["result"]

    def _death(self, timer: threading.Timer, logged: int, *, loading: bool) -> RunError:
        code = self._process.wait()
        timer.join(0.05)  # a timer that fired ends at once
        self._stop()
        self.generation += 1
        if not timer.is_alive():
            message = f"no answer in {self._timeout:g} s (--timeout sets the limit)"
            self._timeout = self._timeout_after_hang
            return RunError(message, how="hung", loading=loading)
        ending = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        last_words = self._log.read_bytes()[logged:].decode(errors="replace").strip().splitlines()[-2:]
        message = f"{ending}: {one_line(' '.join(last_words))}" if last_words else ending
        return RunError(message, how="died", loading=loading)

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            if pipe:
                with suppress(BrokenPipeError):  # it held part of a request that the worker will never read
                    pipe.close()

    def close(self) -> None:
        self._closed = True
        self._stop()

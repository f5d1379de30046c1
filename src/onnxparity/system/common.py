"""What the two systems' files share."""

from __future__ import annotations

import math
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

# A wait is cut into steps of this length. So soon is a death noticed while a forked child still holds the pipes open,
# and Ctrl-C on Windows, where it does not end a wait.
_STEP_SECONDS = 0.2


class BaseChild:
    """A process that Ctrl-C does not reach, and that is stopped together with all that it started.

    It is read and written as a file is. That raises TimeoutError past `deadline`, and EOFError once it has ended.
    """

    def __init__(self, command: list[str], **options: Any) -> None:
        """`options` are those of `Popen`."""
        self.deadline = math.inf
        """On the monotonic clock."""
        self._process: Any = subprocess.Popen(command, bufsize=0, **options)
        self._owner = os.getpid()

    def is_alive(self) -> bool:
        """To a forked child, which cannot wait for them, its parent's processes count as ended."""
        return self._process.poll() is None

    def wait(self) -> int:
        """Its exit code, once it has ended."""
        with suppress(EOFError):
            self._wait_until(self._has_ended_in)
        return self._process.returncode

    def end_input(self, seconds: float) -> None:
        """Closes its input, and gives it so long to end by itself."""
        with suppress(OSError):
            self._process.stdin.close()
        self._has_ended_in(seconds)

    def stop(self) -> None:
        if os.getpid() == self._owner:
            self._kill_all()
            self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            pipe.close()

    def _kill_all(self) -> None:
        raise NotImplementedError

    def _has_ended_in(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return not self.is_alive()

    def _wait_until(self, happens_in: Callable[[float], object]) -> None:
        while not happens_in(max(0, min(self.deadline - time.monotonic(), _STEP_SECONDS))):
            if not self.is_alive():
                raise EOFError
            if time.monotonic() >= self.deadline:
                raise TimeoutError


def remove(path: Path) -> None:
    """Deletes a temporary file or folder, as far as that can be done."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)

"""Linux and macOS."""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import ctypes
import fcntl
import mmap
import os
import resource
import select
import shlex
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Callable

from onnxparity.system.common import BaseChild
from onnxparity.system.common import remove as remove

_M_MMAP_THRESHOLD = -3
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
"""By which another program, or a terminal that closes, asks this one to end."""


class Child(BaseChild):
    def __init__(self, command: list[str], **options: Any) -> None:
        super().__init__(command, start_new_session=True, **options)
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            os.set_blocking(pipe.fileno(), False)

    def readinto(self, data: memoryview) -> int:
        while (count := self._process.stdout.readinto(data)) is None:
            self._wait_for(self._process.stdout, select.POLLIN)
        return count

    def write(self, data: memoryview) -> int:
        try:
            while (count := self._process.stdin.write(data)) is None:
                self._wait_for(self._process.stdin, select.POLLOUT)
        except BrokenPipeError:
            raise EOFError from None
        return count

    def _wait_for(self, pipe: IO[bytes], event: int) -> None:
        poll = select.poll()
        poll.register(pipe, event)
        self._wait_until(lambda seconds: poll.poll(1000 * seconds))

    def _kill_all(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
            os.killpg(self._process.pid, signal.SIGKILL)

    @staticmethod
    def crash(code: int) -> str | None:
        """The crash that an exit code stands for, if any."""
        names = {-each.value: each.name for each in signal.Signals}
        return names.get(code, f"signal {-code}") if code < 0 else None

    @staticmethod
    def may_be_from_outside(code: int) -> bool:
        """Whether another program, or the kernel when memory runs out, ends a process with this exit code."""
        return -code in (signal.SIGKILL, signal.SIGINT, *STOP_SIGNALS)


def after_fork(function: Callable[[], None]) -> None:
    """Has the function called in each forked child."""
    os.register_at_fork(after_in_child=function)


def crash_without_asking() -> None:
    """Has a crash end this process at once, as it does here in any case."""


def end_with_children() -> None:
    """Ends this process, which must be a `Child`, and all that it started."""
    os.killpg(0, signal.SIGKILL)


def wait_for_end_of_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)


def resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    except OSError:  # macOS tells only the peak
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release_heap() -> None:
    """Hands back the memory that was freed. Left alone, glibc keeps most of what a model's loading took."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_no_heap() -> None:
    """Has this process hand back each block of over 1 MB as it is freed, which costs time. Only glibc needs telling."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 1 << 20)


def release_pages(mapping: mmap.mmap) -> None:
    """Hands back the memory of what was read from a mapped file."""
    mapping.madvise(mmap.MADV_DONTNEED)


def remove_after_exit(folder: Path) -> None:
    """Sees to it that a temporary folder goes even if this process is killed. Here its workers do that."""


def is_unread(error: OSError) -> bool:
    """Whether a write failed because nothing reads the pipe any more."""
    return isinstance(error, BrokenPipeError)


def lock(file: IO[bytes]) -> bool:
    """Takes a file until it is closed, or gives False if another process has. Anyone may still read it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks
        return not isinstance(error, BlockingIOError)
    return True


def quote(word: str) -> str:
    """A word as the shell takes it, in characters that can be printed."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + repr(os.fsencode(word) + b'"')[2:-2] + "'"  # with a " in it, repr escapes each '

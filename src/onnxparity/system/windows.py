"""Windows."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
import errno
import mmap
import msvcrt
import os
import re
import signal
import subprocess
from concurrent import futures
from ctypes import c_size_t, c_uint32, c_void_p
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Callable

from onnxparity.system import common

STOP_SIGNALS = (signal.SIGBREAK,)

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = c_void_p
_THIS_PROCESS = c_void_p(-1)
_CREATE_SUSPENDED = 0x4
_EXTENDED_LIMITS = 9
_KILL_ON_JOB_CLOSE = 0x2000
_SYNCHRONIZE = 0x100000
_INFINITE = c_uint32(0xFFFFFFFF)
_NO_ERROR_BOXES = 0x1 | 0x2
_LOCK_VIOLATION = 33

_FIRST_CRASH = 0x80000000
_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000006: "a fault in reading a mapped file",
    0xC0000017: "a lack of memory",
    0xC000001D: "an illegal instruction",
    0xC0000094: "an integer division by zero",
    0xC0000095: "an integer overflow",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
    0xE06D7363: "an uncaught C++ exception",
}


class Child(common.BaseChild):
    """Its job object holds all that it starts, and ends them if we are killed. Pipes block, so a thread uses them."""

    def __init__(self, command: list[str], **options: Any) -> None:
        # It joins the job before it can start another process, as the python.exe of a virtual environment does at once.
        super().__init__(command, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP | _CREATE_SUSPENDED, **options)
        self._job, process = c_void_p(_kernel.CreateJobObjectW(None, None)), c_void_p(self._process._handle)
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows, in which the flags follow two times.
        limits = (c_uint32 * 36)(0, 0, 0, 0, _KILL_ON_JOB_CLOSE)
        _kernel.SetInformationJobObject(self._job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))
        _kernel.AssignProcessToJobObject(self._job, process)
        ctypes.windll.ntdll.NtResumeProcess(process)
        self._thread = futures.ThreadPoolExecutor(1)

    def readinto(self, data: memoryview) -> int:
        return self._transfer(self._process.stdout.readinto, data)

    def write(self, data: memoryview) -> int:
        return self._transfer(self._process.stdin.write, data)

    def _transfer(self, move: Callable[[memoryview], int], data: memoryview) -> int:
        moving = self._thread.submit(move, data)
        self._wait_until(lambda seconds: futures.wait([moving], seconds).done)
        try:
            return moving.result()
        except OSError:  # a dead pipe gives "invalid argument"
            raise EOFError from None

    def _kill_all(self) -> None:
        job, self._job = self._job, c_void_p()
        _kernel.TerminateJobObject(job, 1)
        _kernel.CloseHandle(job)
        self._process.kill()  # a sandbox may have kept it out of the job
        self._thread.shutdown(wait=False)

    @staticmethod
    def crash(code: int) -> str | None:
        return f"{_CRASHES.get(code, 'an exception')} (0x{code:08X})" if code >= _FIRST_CRASH else None

    @staticmethod
    def may_be_from_outside(code: int) -> bool:
        """Whoever ends a process chooses its exit code."""
        return code < _FIRST_CRASH


def after_fork(function: Callable[[], None]) -> None:
    """Nothing forks."""


def crash_without_asking() -> None:
    """A box that waits for a click would make a crash look like a hang."""
    _kernel.SetErrorMode(_NO_ERROR_BOXES)


def end_with_children() -> None:
    """The children go with the job."""
    os._exit(1)


def wait_for_end_of_parent(parent: int) -> None:
    """`getppid` stays the same after the parent has gone."""
    _kernel.WaitForSingleObject(c_void_p(_kernel.OpenProcess(_SYNCHRONIZE, False, parent)), _INFINITE)


def resident_bytes() -> int:
    counters = (c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS of 64-bit Windows, in which the working set is third
    _kernel.K32GetProcessMemoryInfo(_THIS_PROCESS, counters, ctypes.sizeof(counters))
    return counters[2]


def release_heap() -> None:
    """Its allocator hands large blocks back by itself."""


def keep_no_heap() -> None:
    """The same."""


def release_pages(mapping: mmap.mmap) -> None:
    """There is no `madvise`. Windows takes these pages back by itself when memory runs short."""


_in_use: set[Path] = set()


def remove(path: Path) -> None:
    """A file that any process has open or mapped cannot be deleted, so each later call tries again."""
    for each in (path, *_in_use.copy()):
        common.remove(each)
        (_in_use.add if os.path.lexists(each) else _in_use.discard)(each)


# Its input ends when we do. Our workers may take a moment longer to let go of their files.
_JANITOR = """
import os, shutil, sys, time
folders = os.fsdecode(sys.stdin.buffer.read()).split("\\n")
for _ in range(50):
    folders = list(filter(os.path.exists, folders))
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    time.sleep(0.2 * bool(folders))
"""


@lru_cache(maxsize=None)
def _janitor() -> Any:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _JANITOR],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=Path(sys.executable).parent,  # or it would keep the user's working folder from being deleted
        creationflags=subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP,
    )


def remove_after_exit(folder: Path) -> None:
    """The workers end with us, and a result may keep files mapped to the last. So one small process outlives us."""
    try:
        _janitor().stdin.write(os.fsencode(folder) + b"\n")
    except OSError:  # it was killed, and the next folder gets another
        _janitor.cache_clear()


def is_unread(error: OSError) -> bool:
    """A dead pipe gives "invalid argument"."""
    return error.errno in (errno.EPIPE, errno.EINVAL)


def lock(file: IO[bytes]) -> bool:
    """A lock keeps readers out too, so it is on a byte far past the end."""
    handle = c_void_p(msvcrt.get_osfhandle(file.fileno()))
    return bool(_kernel.LockFile(handle, 0, 1 << 30, 1, 0)) or ctypes.get_last_error() != _LOCK_VIOLATION


def quote(word: str) -> str:
    """For cmd.exe. `list2cmdline` would leave & and | bare."""
    if re.fullmatch(r"[\w.\\/:+=-][\w.\\/:+=@-]*", word):
        return word
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""') + '"'

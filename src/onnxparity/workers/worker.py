"""The process in which a runtime runs, so that its crashes and hangs are results and not ours.

It may run in another environment, which need hold only numpy and the runtime, on Python 3.8 or later.
"""

from __future__ import annotations

import gc
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from onnxparity import system
from onnxparity.errors import UsageError, is_lack_of_room
from onnxparity.workers.runtime import Runtime
from onnxparity.workers.wire import Channel

# Allocators keep much of what a large model freed. Next to running such a model, starting a worker costs little.
_MAX_KEPT_BYTES = 1 << 27
# Loading a model copies its weights twice. Below this, handing those copies back takes more time than it is worth.
_WORTH_RELEASING = 1 << 25


class Server:
    """Answers a worker's requests. Each public method is one kind of request."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._sessions: dict[str, Any] = {}

    def version(self) -> str:
        return str(self._runtime.version())

    def open(self, key: str, path: str, options: dict[str, str]) -> dict[str, int]:
        """Gives how many nodes each provider has, if the session tells."""
        self._sessions.pop(key, None)  # before the next one takes its memory
        with _releasing_heap():
            self._sessions[key] = self._runtime.load(path, options)
        return getattr(self._sessions[key], "placement", {})

    def run(self, key: str, feeds: dict[str, Any]) -> Any:
        return self._sessions[key](feeds)

    def seconds(self, key: str, samples: list[dict[str, Any]]) -> float:
        """Times a run on each sample, after one that brings the weights back into the caches."""
        session = self._sessions[key]
        session(samples[0])
        start = time.perf_counter()
        for feeds in samples:
            session(feeds)
        return time.perf_counter() - start

    def close(self, key: str) -> None:
        self._sessions.pop(key, None)
        system.release_heap()

    def passes(self, path: str, options: dict[str, str]) -> Any:
        return self._runtime.passes(path, options)

    def write_as_onnx(self, path: str, target: str, options: dict[str, str]) -> None:
        self._runtime.write_as_onnx(path, target, options)

    def output_shapes(self, path: str, options: dict[str, str]) -> Any:
        return self._runtime.output_shapes(path, options)


@contextmanager
def _releasing_heap() -> Iterator[None]:
    """Hand back the memory that the block has freed, if it took much."""
    before = system.resident_bytes()
    yield
    if system.resident_bytes() - before > _WORTH_RELEASING:
        system.release_heap()


class Jobs:
    """The requests that take a worker from one job to the next. Each job gets a server of its own."""

    def __init__(self, factory: str, channel: Channel) -> None:
        self._factory = factory
        self._channel = channel
        self._server: Any = None
        self._resident_at_start: int | None = None
        with suppress(Exception):  # while the caller reads the models; a failure comes again with the first request
            self._current().version()
            self._resident_at_start = system.resident_bytes()
            gc.freeze()  # or each collection between jobs walks through all that was imported

    def answer(self, method: str, arguments: dict[str, Any]) -> Any:
        return getattr(self if method in ("begin_job", "end_job") else self._current(), method)(**arguments)

    def begin_job(self, folder: str, working_folder: str) -> bool:
        self._channel.folder = Path(folder)
        os.chdir(working_folder)
        return True

    def end_job(self) -> bool:
        """Drops every session, and says whether this process is fit for another job."""
        self._server = None
        gc.collect()
        os.chdir("/")
        start = self._resident_at_start
        return start is not None and system.resident_bytes() - start < _MAX_KEPT_BYTES

    def _current(self) -> Any:
        self._server = self._server or _made(self._factory)
        return self._server


def serve(factory: str, folder: str | None = None) -> None:
    """Answer requests until the caller ends. On another host there is no shared folder."""
    # Runtimes and users' code print, and must not do so into the channel.
    requests = os.fdopen(os.dup(0), "rb", 0)
    channel = Channel(requests, os.fdopen(os.dup(1), "wb", 0), Path(folder) if folder else None)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for stream in (sys.stdout, sys.stderr):  # under a narrow encoding, a print could fail, and with it the model
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    system.crash_without_asking()
    wait = partial(system.wait_for_end_of_parent, os.getppid()) if folder else partial(_wait_for_hang_up, requests)
    threading.Thread(target=_end_with_caller, args=(wait, channel), daemon=True).start()
    jobs = Jobs(factory, channel)
    with suppress(EOFError, BrokenPipeError):  # a caller that ends in order kills its workers first
        while True:
            with _releasing_heap():
                _reply(channel, jobs, *channel.receive())
            with suppress(OSError):
                sys.stdout.flush()
    _end(channel)


def _reply(channel: Channel, jobs: Jobs, method: str, arguments: dict[str, Any]) -> None:
    worker = os.getpid()
    try:
        try:
            result = jobs.answer(method, arguments)
        finally:
            if os.getpid() != worker:  # the user's code forked, and the child came back too: only one may answer
                os._exit(0)
        channel.send({"result": result})
    except UsageError as error:
        channel.send({"refused": str(error)})
    except Exception as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        frames = getattr(error, "frames", None)
        full = error.args[:2] if is_lack_of_room(error) else None
        channel.send({"raised": str(error) or type(error).__name__, "missing": missing, "frames": frames, "full": full})


def _made(factory: str) -> Any:
    """`module:Class` is a runtime, or an object that answers requests of its own."""
    module, name = factory.split(":")
    made = getattr(import_module(module), name)()
    return Server(made) if isinstance(made, Runtime) else made


def _end_with_caller(wait_for_its_end: Callable[[], None], channel: Channel) -> None:
    """A worker that hangs never sees its pipe close, and would outlive a caller that was killed."""
    wait_for_its_end()
    _end(channel)


def _wait_for_hang_up(pipe: IO[bytes]) -> None:
    poll = select.poll()
    poll.register(pipe, getattr(select, "POLLRDHUP", select.POLLHUP))  # sshd may give a socket in a pipe's place
    poll.poll()


def _end(channel: Channel) -> None:
    if channel.folder:
        system.remove(channel.folder)
    system.end_with_children()

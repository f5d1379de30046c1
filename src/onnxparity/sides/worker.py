"""The process in which a runtime runs, so that its crashes and hangs are results and not ours.

It may run in another environment, which need hold only numpy and the runtime, on Python 3.8 or later.
"""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxparity.errors import UsageError
from onnxparity.sides.runtimes import Runtime
from onnxparity.sides.wire import Channel


class Server:
    """Answers a worker's requests. Each public method is one kind of request."""

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._sessions: dict[str, Any] = {}

    def version(self) -> str:
        return str(self._runtime.version())

    def open(self, key: str, path: str, options: dict[str, str]) -> None:
        self._sessions.pop(key, None)  # before the next one takes its memory
        self._sessions[key] = self._runtime.load(path, options)

    def run(self, key: str, feeds: dict[str, Any]) -> Any:
        return self._sessions[key](feeds)

    def close(self, key: str) -> None:
        self._sessions.pop(key, None)

    def passes(self, path: str, options: dict[str, str]) -> Any:
        return self._runtime.passes(path, options)


def serve(factory: str, folder: str) -> None:
    # Runtimes and users' code print, and must not do so into the channel.
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), Path(folder))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=end_with_parent, args=(os.getppid(), Path(folder)), daemon=True).start()
    server = None
    with suppress(Exception):  # while the caller reads the models; a failure comes again with the first request
        server = _made(factory)
        server.version()
    while True:
        try:
            method, arguments = channel.receive()
        except EOFError:  # a caller that ends in order kills its workers first
            shutil.rmtree(folder, ignore_errors=True)
            return
        try:
            server = server or _made(factory)
            channel.send({"result": getattr(server, method)(**arguments)})
        except UsageError as error:
            channel.send({"refused": str(error)})
        except Exception as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            channel.send(
                {
                    "raised": str(error) or type(error).__name__,
                    "missing": missing,
                    "frames": getattr(error, "frames", None),
                }
            )
        del arguments  # they may map large files
        sys.stdout.flush()


def _made(factory: str) -> Any:
    """`module:Class` is a runtime, or an object that answers requests of its own."""
    module, name = factory.split(":")
    made = getattr(import_module(module), name)()
    return Server(made) if isinstance(made, Runtime) else made


def end_with_parent(parent: int, folder: Path) -> None:
    """A worker that hangs never sees its pipe close, and would outlive a caller that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)

"""Keeps a job's files on another host, and removes them when the connection ends. It arrives as text, by ssh.

A request is a line of JSON with the files to remove and to append to, and then those bytes. Each gets a line in reply.
"""

import json
import shutil
import signal
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_CHUNK = 1 << 20


def _append(path: Path, size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        while size:
            if not (data := sys.stdin.buffer.read(min(size, _CHUNK))):
                sys.exit()
            size -= file.write(data)


def keep() -> None:
    if sys.version_info < (3, 8) or not find_spec("numpy"):
        sys.exit(f"{sys.executable} lacks numpy, or is older than Python 3.8: python= names another")
    for each in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(each, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="onnxparity-") as folder:
        for request in map(json.loads, sys.stdin.buffer):
            for name in request.get("remove", ()):
                Path(folder, name).unlink()
            try:
                for name, size in request.get("append", ()):
                    _append(Path(folder, name), size)
            except OSError as error:
                sys.exit(f"cannot write to {Path(folder).parent}: {error.strerror}")
            print(json.dumps({"folder": folder, "free": shutil.disk_usage(folder).free}), flush=True)


if __name__ == "__main__":
    keep()

"""One line on stderr that says what long work is doing. It is for people, so only a terminal gets it."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onnxparity import progress
from onnxparity.wording import printable

_QUIET_SECONDS = 1.0
_ERASE = "\r\x1b[K"


@contextmanager
def status_line() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    doing, start, done = ["starting"], time.monotonic(), threading.Event()

    def draw() -> None:
        done.wait(_QUIET_SECONDS)
        while not done.is_set():
            line = f"{time.monotonic() - start:3.0f} s  {printable(doing[0])}"
            print(_ERASE, line[: shutil.get_terminal_size().columns - 1], sep="", end="", file=sys.stderr, flush=True)
            if done.wait(0.2):
                print(_ERASE, end="", file=sys.stderr, flush=True)

    drawer = threading.Thread(target=draw, daemon=True)
    drawer.start()
    try:
        with progress.heard_by(lambda text: doing.__setitem__(0, text)):
            yield
    finally:
        done.set()
        drawer.join()

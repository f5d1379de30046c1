"""What long work is doing, on stderr: the log with `--verbose`, and else one line, which only a terminal gets."""

import logging
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from onnxparity import progress
from onnxparity.wording import printable

_QUIET_SECONDS = 1.0
_ERASE = "\r\x1b[K"
_terminal = threading.Lock()


@contextmanager
def reporting(verbose: bool) -> Iterator[Callable[[], None]]:
    """Gives the function with which another process joins in."""
    start_log = partial(_start_log, verbose, time.time())
    start_log()
    with _status_line() if sys.stderr.isatty() and not verbose else nullcontext():
        yield start_log


@contextmanager
def without_status_line() -> Iterator[None]:
    """Take the line off the terminal, so that something else can be printed. It comes back by itself."""
    with _terminal:
        print(_ERASE * sys.stderr.isatty(), end="", file=sys.stderr, flush=True)
        yield


def _start_log(verbose: bool, start: float) -> None:
    def add_line(record: logging.LogRecord) -> bool:
        name = record.name.removeprefix("onnxparity.")
        record.line = f"{record.created - start:7.2f} s  {name}: {printable(record.getMessage())}"
        return True

    if verbose:
        handler, logger = logging.StreamHandler(), logging.getLogger("onnxparity")  # not the root: httpx logs secrets
        handler.addFilter(add_line)
        handler.setFormatter(logging.Formatter("%(line)s"))
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.DEBUG)


@contextmanager
def _status_line() -> Iterator[None]:
    doing, start, done = ["starting"], time.monotonic(), threading.Event()

    def draw() -> None:
        done.wait(_QUIET_SECONDS)
        while not done.is_set():
            line = f"{time.monotonic() - start:3.0f} s  {printable(doing[0])}"
            line = line[: shutil.get_terminal_size().columns - 1]
            with _terminal:
                print(_ERASE, line, sep="", end="", file=sys.stderr, flush=True)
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

"""What a job is doing, and how long it may take.

The library is silent, and the command listens. Each experiment asks first whether there is time left.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

Listener = TypeVar("Listener")

_of_steps: ContextVar[Callable[[str], None] | None] = ContextVar("listener of steps", default=None)
_of_verdicts: ContextVar[Callable[[str, str], None] | None] = ContextVar("listener of verdicts", default=None)


@dataclass(eq=False)
class Deadline:
    end: float
    has_cut_short: bool = False


class _OutOfTime(BaseException):
    """No `Exception`, so that nothing takes it for the outcome of an experiment."""


_open: ContextVar[tuple[Deadline, ...]] = ContextVar("deadlines", default=())


@contextmanager
def time_limit(seconds: float) -> Iterator[Deadline]:
    """Leave the block, with no error, at the first `check` after so many seconds."""
    deadline = Deadline(time.monotonic() + seconds)
    token = _open.set((*_open.get(), deadline))
    try:
        yield deadline
    except _OutOfTime as error:
        if error.args[0] is not deadline:
            raise
        deadline.has_cut_short = True
    finally:
        _open.reset(token)


def check_deadline() -> None:
    for deadline in _open.get():
        if time.monotonic() >= deadline.end:
            raise _OutOfTime(deadline)


def say(doing: str) -> None:
    if listener := _of_steps.get():
        listener(doing)


def announce(verdict: str, summary: str) -> None:
    if listener := _of_verdicts.get():
        listener(verdict, summary)


def heard_by(listener: Callable[[str], None]) -> AbstractContextManager[None]:
    return _listening(_of_steps, listener)


def verdict_heard_by(listener: Callable[[str, str], None]) -> AbstractContextManager[None]:
    return _listening(_of_verdicts, listener)


@contextmanager
def _listening(channel: ContextVar[Listener | None], listener: Listener) -> Iterator[None]:
    token = channel.set(listener)
    try:
        yield
    finally:
        channel.reset(token)

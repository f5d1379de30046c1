"""Time limits on work that is made of many experiments. Each experiment asks first whether there is time left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(eq=False)
class Deadline:
    end: float
    has_cut_short: bool = False


class _OutOfTime(BaseException):
    """No `Exception`, so that nothing takes it for the outcome of an experiment."""


_open: ContextVar[tuple[Deadline, ...]] = ContextVar("deadlines", default=())


@contextmanager
def within(seconds: float) -> Iterator[Deadline]:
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


def check() -> None:
    for deadline in _open.get():
        if time.monotonic() >= deadline.end:
            raise _OutOfTime(deadline)

"""What a job is doing now, for whoever listens. The library is silent; the command listens at a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def say(doing: str) -> None:
    if listener := _listener.get():
        listener(doing)


@contextmanager
def heard_by(listener: Callable[[str], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)

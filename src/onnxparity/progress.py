"""What a job is doing, and its verdict once that is known. The library is silent; the command listens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

Listener = TypeVar("Listener")

_of_steps: ContextVar[Callable[[str], None] | None] = ContextVar("listener of steps", default=None)
_of_verdicts: ContextVar[Callable[[str, str], None] | None] = ContextVar("listener of verdicts", default=None)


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

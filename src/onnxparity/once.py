"""Methods whose costly result is kept. Unlike a cached property, the call shows that work may be done."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

Owner = TypeVar("Owner")
Result = TypeVar("Result")
_PREFIX = "_once_"


def once(method: Callable[[Owner], Result]) -> Callable[[Owner], Result]:
    """Run a method that takes no arguments the first time that it is called on an object, and keep what it returns."""
    key = _PREFIX + method.__name__

    @wraps(method)
    def remembering(self: Owner) -> Result:
        if key not in vars(self):
            vars(self)[key] = method(self)
        return vars(self)[key]

    return remembering


def forget(owner: object) -> None:
    """Drop all that an object's methods have kept. It is worked out again if it is asked for."""
    for key in [key for key in vars(owner) if key.startswith(_PREFIX)]:
        del vars(owner)[key]

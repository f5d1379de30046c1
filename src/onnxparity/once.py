"""Methods whose costly result is kept. Unlike a cached property, the call shows that work may be done."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

Owner = TypeVar("Owner")
Result = TypeVar("Result")
_PREFIX = "_once_"


def once(method: Callable[[Owner], Result]) -> Callable[[Owner], Result]:
    """Run a method that takes no arguments the first time that it is called on an object, and keep what it returns."""

    @wraps(method)
    def remembering(self: Owner) -> Result:
        return kept(self, method.__name__, lambda: method(self))

    return remembering


def kept(owner: object, name: str, make: Callable[[], Result]) -> Result:
    """Give what an object keeps under a name, and make it if it has nothing yet."""
    if (key := _PREFIX + name) not in vars(owner):
        vars(owner)[key] = make()
    return vars(owner)[key]


def forget(owner: object) -> None:
    """Drop all that an object's methods have kept. It is worked out again if it is asked for."""
    for key in [key for key in vars(owner) if key.startswith(_PREFIX)]:
        del vars(owner)[key]

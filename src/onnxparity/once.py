"""Methods whose costly result is kept. Unlike a cached property, the call shows that work may be done."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

Owner = TypeVar("Owner")
Result = TypeVar("Result")


def once(method: Callable[[Owner], Result]) -> Callable[[Owner], Result]:
    """Run a method that takes no arguments the first time that it is called on an object, and keep what it returns."""
    key = f"_once_{method.__name__}"

    @wraps(method)
    def remembering(self: Owner) -> Result:
        if key not in vars(self):
            vars(self)[key] = method(self)
        return vars(self)[key]

    return remembering

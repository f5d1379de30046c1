"""Which named input goes where among the arguments of a function, or of a module's `forward`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from onnxparity.errors import UsageError
from onnxparity.wording import listing, quoted

Path = tuple[str | int, ...]
"""A parameter's name, or a position in *args; then the keys into it."""

# The order of a layer's tensors in a key-value cache, as Hugging Face's exporters name them.
_CACHE_SLOTS = {"key": 0, "value": 1, "decoder.key": 0, "decoder.value": 1, "encoder.key": 2, "encoder.value": 3}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str
    """As `inspect.Parameter` spells it."""
    is_required: bool
    takes: Literal["tensors", "number", "cache"]

    @property
    def is_variadic(self) -> bool:
        return self.kind.startswith("VAR_")


def by_name(name: str, parameters: Sequence[Parameter]) -> Path | None:
    """`x`, or an item of a nested argument such as `past_key_values.0.key` or `state_1`."""
    named = {parameter.name: parameter.name for parameter in parameters if not parameter.is_variadic}
    # Exported files keep this name for the cache, whatever the module's release of Transformers calls it.
    for cache in (parameter for parameter in parameters if parameter.takes == "cache"):
        named.setdefault("past_key_values", cache.name)
    if name in named:
        return (named[name],)
    for prefix in sorted(named, key=len, reverse=True):
        if match := re.fullmatch(rf"{re.escape(prefix)}(?:\.(.+)|_(\d+(?:_\d+)*))", name):
            keys = match[1] or match[2].replace("_", ".")
            layer, _, slot = keys.partition(".")
            return (named[prefix], *([layer, str(_CACHE_SLOTS[slot])] if slot in _CACHE_SLOTS else keys.split(".")))
    return None


def place(names: Iterable[str], parameters: Sequence[Parameter], noun: str) -> dict[str, Path]:
    """Place each input by its name, or else by its position. `noun` is what an error calls the side."""
    found = {name: by_name(name, parameters) for name in names}
    # `x_1` beside `x`, or `input.1` alone, is an exporter's way to make a name unique, and no item of a container.
    for name, path in found.items():
        if path and len(path) == 2 and str(path[1]).isdecimal():
            siblings = [other for other in found.values() if other and other[0] == path[0]]
            if (path[0], "0") not in siblings:
                found[name] = None
    places = {name: path for name, path in found.items() if path}
    taken = {path[0] for path in places.values()}
    free = [each for each in parameters if each.name not in taken and each.kind.startswith("POSITIONAL")]
    kinds = {parameter.kind for parameter in parameters}
    for index, name in enumerate(name for name in found if name not in places):
        # Where other inputs went by name, an optional parameter is more likely to be unused than misnamed.
        if index < len(free) and (free[index].is_required or not taken or "VAR_KEYWORD" not in kinds):
            places[name] = (free[index].name,)
        elif "VAR_POSITIONAL" in kinds and not (taken and "VAR_KEYWORD" in kinds):
            places[name] = (index,)
        elif "VAR_KEYWORD" in kinds and name.isidentifier():
            places[name] = (name,)
        else:
            takes = listing((parameter.name for parameter in parameters), 20) if parameters else "none"
            raise UsageError(
                f'the {noun} takes no input "{name}": it takes {takes}. '
                "For the items of a tuple argument, give --inputs under names such as state.0 and state.1"
            )
    filled = {path[0] for path in places.values()}
    if missing := [
        each.name for each in parameters if each.is_required and not each.is_variadic and each.name not in filled
    ]:
        raise UsageError(
            f"the {noun} needs {quoted(missing)}, which the other side does not take: give it with --inputs"
        )
    order: dict[str | int, int] = {parameter.name: index for index, parameter in enumerate(parameters)}
    return dict(sorted(places.items(), key=lambda item: order.get(item[1][0], len(order))))

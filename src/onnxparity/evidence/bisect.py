"""Two searches over experiments that are costly to run."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def shortest_prefix(items: Sequence[Item], holds: Callable[[Sequence[Item]], bool]) -> Sequence[Item]:
    """Find the shortest prefix for which `holds` is true, by bisection. It must be true for all the items."""
    return items[: 1 + bisect_left(range(1, len(items)), True, key=lambda length: holds(items[:length]))]


def minimal(items: Sequence[Item], holds: Callable[[Sequence[Item]], bool]) -> list[Item]:
    """Find a subset for which `holds` is true, and from which no one item can go. Earlier items are dropped first."""
    kept = list(items)
    size = max(len(kept) // 2, 1)
    while size:
        start = 0
        while start < len(kept):
            rest = kept[:start] + kept[start + size :]
            if rest and holds(rest):
                kept = rest
            else:
                start += size
        size = min(size // 2, max(len(kept) // 2, 1))
    return kept

"""Small pieces of English that messages share."""

from collections.abc import Iterable
from decimal import Decimal


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(share: float) -> str:
    """A share to two digits, with no exponent."""
    return f"{Decimal(f'{100 * share:.2g}'):,f}%"


def listing(items: Iterable[object], most: int = 6, *, last: str = "and") -> str:
    """`a, b and c`, cut short after `most` items."""
    words = list(map(str, each_node_once(items)))
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]])) or "nothing"


def each_node_once(items: Iterable[object]) -> list[object]:
    """Drop the repeats of a node, as the parts that spell one out all have its name. Other items may repeat."""
    return list({str(item) if hasattr(item, "label") else place: item for place, item in enumerate(items)}.values())


def quoted(names: Iterable[str], most: int = 6) -> str:
    return listing((f'"{name}"' for name in names), most)


def sentences(*parts: str | int | None) -> str:
    """The texts among the parts, so that one can be given as `condition and text`."""
    return " ".join(part for part in parts if part and isinstance(part, str))


def one_line(text: object, most: int = 400) -> str:
    """A library's message, fit to stand inside a sentence."""
    line = " ".join(str(text).split()).rstrip(".")
    return line if len(line) <= most else f"{line[: most // 2]} ... {line[-most // 2 :]}"


def printable(text: str) -> str:
    """With control characters spelled out, so that a name in a model cannot steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{Decimal(f'{1000 * seconds:.3g}'):f} ms"


def size(bytes: int | None) -> str:
    if bytes is None:
        return "-"
    power, unit = next((each for each in ((9, "GB"), (6, "MB")) if bytes >= 10 ** each[0]), (3, "kB"))
    return f"{Decimal(f'{bytes / 10**power:.3g}'):f} {unit}"

"""The options that commands share, and the parsing of their values."""

import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from onnxparity.errors import UsageError
from onnxparity.limits import DEFAULT_MEMORY

Parsed = TypeVar("Parsed")


class SearchDepth(StrEnum):
    NONE = "none"
    QUICK = "quick"
    THOROUGH = "thorough"


SIDE = "PROGRAM[@RUNTIME[:key=value,...]], such as model.onnx or model.onnx@ort:opt=none."

Outputs = Annotated[list[str] | None, Option(metavar="NAMES", help="Compare only these outputs.")]
Map = Annotated[
    list[str] | None,
    Option("--map", metavar="A=B", help="Pair the reference's input or output A with the candidate's B."),
]
Inputs = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="A .npz, .npy, .safetensors or .json file, a folder, or script.py:function. Default: generated.",
    ),
]
Search = Annotated[SearchDepth, Option(help="How hard to look for an input that shows a fault.")]
Seed = Annotated[int, Option(min=0, help="For generated inputs and the search.")]
Budget = Annotated[float | None, Option(min=0, metavar="SECONDS", help="Stop the search after this long.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="One run that takes longer has hung.")]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="How much of the inner values to hold at once, such as 500M. Default: 1G.")
]
Dims = Annotated[
    list[str] | None, Option("--dim", metavar="AXIS=SIZE", help="The size of a named axis in generated inputs.")
]
Shapes = Annotated[
    list[str] | None, Option("--shape", metavar="INPUT=1,3,224,224", help="The shape of a generated input.")
]
Ranges = Annotated[
    list[str] | None, Option("--range", metavar="INPUT=LOW,HIGH", help="The range of a generated input's values.")
]
Trust = Annotated[bool, Option("--trust", help="Load a .pt2 file, whose pickles can run any code.")]
Headers = Annotated[
    list[str] | None,
    Option("--header", metavar="'NAME: VALUE'", help="Sent to a server; so is each line of ONNXPARITY_HEADERS."),
]
CaCert = Annotated[
    Path | None, Option(metavar="FILE", help="The certificate authority to trust for https:// and grpcs://.")
]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the report as JSON.")]
HtmlFile = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write the report as one offline page.")]
Repro = Annotated[
    Path | None,
    Option(metavar="DIR", help="Write the smallest models that show each fault, a script and a bug report."),
]
RandomWeights = Annotated[
    bool, Option("--random-weights", help="In --repro, use random numbers wherever the fault survives that.")
]
FixFile = Annotated[
    Path | None, Option("--fix", metavar="FILE", help="Write the candidate with its faulty regions repaired.")
]
Accept = Annotated[
    Path | None, Option(metavar="REPORT", help="Pass on the findings in this JSON report; fail on others.")
]
Atol = Annotated[float | None, Option(help="An absolute tolerance of your own, in place of the measured allowance.")]
Rtol = Annotated[float | None, Option(help="A relative tolerance of your own.")]
SaveInput = Annotated[
    Path | None,
    Option(metavar="FILE", help="Where to save a generated input that shows a fault. Default: a new .npz here."),
]


def assignments(flag: str, items: list[str] | None, parse: Callable[[str], Parsed], example: str) -> dict[str, Parsed]:
    """`NAME=VALUE`, or Polygraphy's `NAME:[VALUE]`."""
    parsed = {}
    for item in items or ():
        match = re.fullmatch(r"(.+):\[(.*)\]", item) or re.fullmatch(r"(.+)=\[?(.*?)\]?", item)
        try:
            if not match:
                raise ValueError(item)
            parsed[match[1].strip()] = parse(match[2].strip())
        except ValueError:
            raise UsageError(f"{flag} {item} should look like {example}") from None
    return parsed


def hints(dims: list[str] | None, shapes: list[str] | None, ranges: list[str] | None) -> dict[str, Any]:
    return {
        "dims": assignments("--dim", dims, int, "batch=2"),
        "shapes": assignments("--shape", shapes, _shape, "image=1,3,224,224"),
        "ranges": assignments("--range", ranges, _range, "image=0,255"),
    }


def bytes_of(size: str | None) -> int:
    if size is None:
        return DEFAULT_MEMORY
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([MGT])(?:I?B)?", size.strip().upper())):
        raise UsageError(f"--memory {size} should look like 500M or 2G")
    return int(float(match[1]) * 1024 ** (2 + "MGT".index(match[2])))


def names_of(pairs: list[str] | None) -> dict[str, str]:
    return assignments("--map", split(pairs), str, "input=input_1")


def batch_axis_of(items: list[str] | None) -> int | str | dict[str, int] | None:
    words = split(items)
    if len(words) == 1 and "=" not in words[0]:
        return int(words[0]) if words[0].removeprefix("-").isdecimal() else words[0]
    return assignments("--batch-axis", words, int, "0, batch or tokens=1") or None


def split(items: list[str] | None) -> list[str]:
    """An option that may be repeated, or list its values with commas."""
    return [word.strip() for item in items or () for word in item.split(",") if word.strip()]


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in re.split("[,x]", text)) if text else ()


def _range(text: str) -> tuple[float, float]:
    low, high = map(float, re.split("[,:]", text))
    return low, high

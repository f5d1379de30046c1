"""Every option, once. The flags are made from here, and a test holds the Python functions to the same."""

# ruff: noqa: RUF009  (`_option` returns a dataclass field, and no shared value)

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from onnxparity.errors import UsageError
from onnxparity.findings import BoxLayout, Task
from onnxparity.limits import DEFAULT_DIAGNOSIS_TIME, DEFAULT_MEMORY, DEFAULT_TIMEOUT
from onnxparity.sides.serving.address import Access, parse_headers

Depth = Literal["none", "quick", "thorough"]
Float16 = Literal["as-written", "as-run"]
BatchAxis = int | str | Mapping[str, int] | None
"""A position in every input, the name of an axis, or a position for each input that has one."""
Metric = str | Callable[..., float]
"""A function, or `file.py:function`."""
File = str | os.PathLike[str] | None


def _text(value: object) -> str:
    value = list(map("=".join, value.items())) if isinstance(value, dict) else value
    return ",".join(value) if isinstance(value, list) else str(value)


@dataclass(frozen=True)
class Option:
    usage: str
    """The flags, and then the metavar if there is one."""
    commands: str
    description: str
    parse: Callable[[list[str]], object] | None = None
    """From the text after each use of the flag. Without it, the field's type says how the text is read."""
    text: Callable[[Any], str] = _text
    """The reverse, for the command that replays a failure of a sweep."""
    min: int | None = None
    max: int | None = None
    replay: Literal["always", "for other inputs", "never"] = "always"
    """Whether a command that replays a failure repeats it. One with a saved trigger needs no other inputs."""

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def metavar(self) -> str | None:
        return " ".join(self.usage.split()[len(self.flags) :]) or None


def _option(default: object, *definition: Any, secret: bool = False, **more: Any) -> Any:
    return field(default=default, repr=not secret, metadata={"option": Option(*definition, **more)})


def _split(items: list[str]) -> list[str]:
    return [word.strip() for item in items for word in item.split(",") if word.strip()]


def _assignments(flag: str, example: str, parse: Callable[[str], object], items: list[str]) -> dict[str, object]:
    """`NAME=VALUE`, or Polygraphy's `NAME:[VALUE]`."""
    parsed = {}
    for item in items:
        match = re.fullmatch(r"(.+):\[(.*)\]", item) or re.fullmatch(r"(.+)=\[?(.*?)\]?", item)
        try:
            if not match:
                raise ValueError(item)
            parsed[match[1].strip()] = parse(match[2].strip())
        except ValueError:
            raise UsageError(f"{flag} {item} should look like {example}") from None
    return parsed


def _names(flag: str, example: str, items: list[str]) -> object:
    return _assignments(flag, example, str, _split(items))


def _shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in re.split("[,x]", text)) if text else ()


def _range(text: str) -> tuple[float, float]:
    low, high = map(float, re.split("[,:]", text))
    return low, high


def size_in_bytes(flag: str, sizes: list[str]) -> int:
    if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([MGT])(?:I?B)?", sizes[-1].strip().upper())):
        raise UsageError(f"{flag} {sizes[-1]} should look like 500M or 2G")
    return int(float(match[1]) * 1024 ** (2 + "MGT".index(match[2])))


def _batch_axis(items: list[str]) -> object:
    words = _split(items)
    if len(words) == 1 and "=" not in words[0]:
        return int(words[0]) if words[0].removeprefix("-").isdecimal() else words[0]
    return _assignments("--batch-axis", "0, batch or tokens=1", int, words) or None


_choice_of_inputs = partial(_option, replay="for other inputs")
_not_replayed = partial(_option, replay="never")
_ALL = "compare check dump optimize rank sweep"
_GENERATING = "compare check dump optimize rank"
_REPRODUCING = "compare check optimize"
_SEARCHING = "compare check optimize rank"
_TWO_SIDED = "compare optimize rank sweep"
_ANY_SIDE = "compare check rank sweep"
_JUDGING = "compare rank sweep"
_last = itemgetter(-1)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for. An option that the command at hand does not take has its default."""

    output: File = _not_replayed(None, "--output -o FILE", "dump",
        "A .npz or .safetensors file. Without it, only the table is shown.")
    names: Sequence[str] = _option((), "--name PATTERN", "dump",
        "Keep the values whose names match; * and ? are wildcards.", list)
    ops: Sequence[str] = _option((), "--op TYPES", "dump", "Keep the values that these operators make.", _split)
    app: str | Sequence[str] | None = _option(None, "--app COMMAND", "compare",
        "A Python program that loads the reference's files. Compare on its calls, and in its own loop.", _last)
    outputs: Sequence[str] = _option((), "--outputs NAMES", _JUDGING, "Compare only these outputs.", _split)
    map: Mapping[str, str] | None = _option(None, "--map A=B", _JUDGING,
        "Pair the reference's input or output A with the candidate's B.", partial(_names, "--map", "input=input_1"))
    search: Depth = _choice_of_inputs("quick", "--search", f"{_SEARCHING} sweep",
        "How hard to look for an input that shows a fault.")
    seed: int = _choice_of_inputs(0, "--seed", _ALL, "For generated inputs and the search.", min=0)
    atol: float | None = _option(None, "--atol", _TWO_SIDED,
        "An absolute tolerance of your own, in place of the measured allowance.")
    rtol: float | None = _option(None, "--rtol", _TWO_SIDED, "A relative tolerance of your own.")
    float16: Float16 = _option("as-written", "--float16", f"{_SEARCHING} sweep",
        "as-run leaves out the test in which each float16 result is rounded, as a GPU does and an x86 CPU does not.")
    task: Task | None = _not_replayed(None, "--task", _JUDGING, "What the model is for. Default: a guess.")
    labels: Any = _not_replayed(None, "--labels FILE", _JUDGING,
        "A class for each row, in .npy or one on each line, to measure accuracy.", _last)
    require: str | Sequence[str] = _not_replayed((), "--require 'top1>=0.99'", _JUDGING,
        "A bound in place of the default ones, for the outputs that its metric measures. May be repeated.", _split)
    metric: Any = _not_replayed((), "--metric FILE.py:FUNCTION", _JUDGING,
        "A metric of your own: function(reference, candidate, inputs) gives a number for one sample.", list)
    boxes: BoxLayout | None = _not_replayed(None, "--boxes", _JUDGING, "The layout of detections. Default: a guess.")
    confidence: float | None = _not_replayed(None, "--confidence", _JUDGING,
        "The score from which your application keeps a detection. Default: 0.25 for a raw head.", min=0, max=1)
    iou: float | None = _not_replayed(None, "--iou", _JUDGING,
        "The overlap above which its non-maximum suppression drops a box. Default: no suppression.", min=0, max=1)
    classes: File | Sequence[str] = _not_replayed(None, "--classes FILE", _JUDGING,
        "The classes' names, one on each line. Default: those in the model or its folder.", _last)
    preprocess: Any = _choice_of_inputs(None, "--preprocess HOW", _ALL,
        "For --inputs that are pictures: imagenet, unit (0..1), raw (0..255) or file.py:function.", _last)
    prompt: str | Sequence[str] = _choice_of_inputs((), "--prompt TEXT", "compare rank",
        "Text for a language model, in place of --inputs. May be repeated.", list)
    chat: bool = _choice_of_inputs(False, "--chat", _JUDGING, "Put each prompt into the model's chat template.")
    tokenizer: File = _choice_of_inputs(None, "--tokenizer FOLDER", _JUDGING,
        "A folder or hf:ORG/NAME with the tokenizer or feature extractor for both sides.")
    batch_size: int | None = _choice_of_inputs(None, "--batch-size N", _JUDGING,
        "How many texts, or rows of a table, make one sample. Default: one text; all rows, or one in a sweep.", min=1)
    max_length: int | None = _choice_of_inputs(None, "--max-length TOKENS", _JUDGING,
        "Cut longer texts to this length, and say so.", min=1)
    steps: int | None = _choice_of_inputs(None, "--steps", _JUDGING,
        "Decode this many steps, feeding outputs back as inputs. Default: 32 for a prompt, and otherwise 1.", min=1)
    feedback: Mapping[str, str] | None = _choice_of_inputs(None, "--feedback OUTPUT=INPUT", "compare rank",
        "What to feed back; * matches the same text on both sides. Default: present.*=past_key_values.*",
        partial(_names, "--feedback", "present.*=past_key_values.*"))
    dims: Mapping[str, int] | None = _choice_of_inputs(None, "--dim AXIS=SIZE", _GENERATING,
        "The size of a named axis in generated inputs.", partial(_assignments, "--dim", "batch=2", int))
    shapes: Mapping[str, Sequence[int]] | None = _choice_of_inputs(None, "--shape INPUT=1,3,224,224", _GENERATING,
        "The shape of a generated input.", partial(_assignments, "--shape", "image=1,3,224,224", _shape))
    ranges: Mapping[str, tuple[float, float]] | None = _choice_of_inputs(None, "--range INPUT=LOW,HIGH", _GENERATING,
        "The range of a generated input's values.", partial(_assignments, "--range", "image=0,255", _range))
    trust: bool = _option(False, "--trust", _ANY_SIDE,
        "Load a .pt, .pt2, .joblib or .pkl file, or a Keras or Transformers model's own code. Each can run anything.")
    headers: Mapping[str, str] | None = _not_replayed(None, "--header 'NAME: VALUE'", _ANY_SIDE,
        "Sent to a server; so is each line of ONNXPARITY_HEADERS.", parse_headers, secret=True)
    ca_cert: File = _option(None, "--ca-cert FILE", _ANY_SIDE,
        "The certificate authority to trust for https:// and grpcs://.")
    budget: float | None = _choice_of_inputs(None, "--budget SECONDS", _SEARCHING,
        "Stop the search after this long.", min=0)
    diagnosis_time: float = _option(DEFAULT_DIAGNOSIS_TIME, "--diagnosis-time SECONDS", "compare check sweep",
        "Stop looking for a failure's cause after this long, and report what is known.", min=0)
    timeout: float = _option(DEFAULT_TIMEOUT, "--timeout SECONDS", _ALL, "One run that takes longer has hung.")
    memory: int = _option(DEFAULT_MEMORY, "--memory SIZE", _ALL,
        "The memory to take beyond a plain run of both sides, such as 500M (in Python, bytes). Default: 1G.",
        partial(size_in_bytes, "--memory"), lambda size: f"{size / 2**20:.12g}M")
    batch_axis: BatchAxis = _option(None, "--batch-axis AXIS", "check",
        "Where the model does not name it: a position, an axis name, or INPUT=POSITION.", _batch_axis)
    triton_config: File = _option(None, "--triton-config FILE", "check", "Check this config.pbtxt against the model.")
    html: File = _not_replayed(None, "--html FILE", f"{_SEARCHING} show", "Also write the report as one offline page.")
    wav: File = _not_replayed(None, "--wav DIR", "compare",
        "For text to speech: write both sides' sound on one input, as reference.wav and candidate.wav.")
    sample_rate: int = _not_replayed(22050, "--sample-rate HZ", "compare", "Of the sound that --wav writes.", min=1)
    repro: File = _not_replayed(None, "--repro DIR", _REPRODUCING,
        "Write the smallest models that show each fault, a script and a bug report.")
    random_weights: bool = _not_replayed(False, "--random-weights", _REPRODUCING,
        "In --repro, use random numbers wherever the fault survives that.")
    fix: File = _not_replayed(None, "--fix PATH", "compare check",
        "Write the candidate with its faulty regions repaired: as a file or, if it is a folder, as a new folder.")
    accept: File = _option(None, "--accept REPORT", "compare check",
        "Pass on the findings in this JSON report; fail on others.")

    @classmethod
    def taken_by(cls, command: str) -> Iterator[tuple[Field[Any], Option]]:
        for each in fields(cls):
            if command in each.metadata["option"].commands.split():
                yield each, each.metadata["option"]

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """Pick the options from a function's arguments."""
        return cls(**{each.name: arguments[each.name] for each in fields(cls) if each.name in arguments})

    @property
    def access(self) -> Access:
        return Access(self.headers or {}, path_of(self.ca_cert))

    def keywords(self, function: str) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each, _ in Options.taken_by(function)}


@dataclass(frozen=True, kw_only=True)
class CommandOptions(Options):
    """With those that only the command line has."""

    jobs: int = _option(1, "--jobs -j N", "sweep", "How many local processes to use.", min=1, max=256)
    scheduler: str | None = _option(None, "--scheduler ADDRESS", "sweep", "Run on this Dask scheduler's workers.")
    jsonl: Path | None = _option(None, "--jsonl FILE", "sweep",
        "Write a line for each result. If the file exists, go on from its end.")
    restart: bool = _option(False, "--restart", "sweep", "Replace the --jsonl file instead.")
    junit: Path | None = _option(None, "--junit FILE", "sweep", "Also write JUnit XML.")
    json: Path | None = _not_replayed(None, "--json FILE", _ALL, "Also write the report as JSON.")
    save_input: Path | None = _not_replayed(None, "--save-input FILE", "compare check",
        "Where to save a generated input that shows a fault. Default: a new .npz here.")
    verbose: bool = _not_replayed(False, "--verbose -v", f"{_ALL} example", "Log each step of the work to stderr.")
# fmt: on


GROUPS = {
    "Inputs": "inputs app pairs preprocess prompt chat tokenizer batch_size max_length steps feedback dims shapes "
    "ranges map search seed batch_axis trust headers ca_cert",
    "Criteria": "outputs task require labels classes metric boxes confidence iou atol rtol float16 accept "
    "triton_config",
    "Reports": "output names ops json html jsonl restart junit save_input wav sample_rate verbose",
    "Repair": "tool fix repro random_weights",
    "Limits": "budget diagnosis_time timeout memory jobs scheduler",
}
"""The headings of `--help`, each with its options in order."""


def several(value: Any) -> list[Any]:
    """Take one value of an option that may be repeated as a list of one."""
    return [value] if isinstance(value, str | os.PathLike) or callable(value) else list(value)


def path_of(file: File) -> Path | None:
    return None if file is None else Path(file)

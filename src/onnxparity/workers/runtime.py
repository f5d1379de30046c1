"""What a worker needs of a runtime that opens ONNX models. It may run on Python 3.8."""

from __future__ import annotations

import io
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, ClassVar, Dict, NamedTuple

Options = Dict[str, str]
Session = Callable[[Dict[str, Any]], Dict[str, Any]]
"""From named inputs to every output, by name. Tensors are numpy arrays, sequences lists, and maps dicts."""


_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""How onnx.proto stores the name of a file of external data, up to its length. A worker need not have onnx."""


@dataclass
class Placed:
    """A session that tells where its nodes run."""

    run: Session
    placement: dict[str, int]
    """How many nodes each provider has. The one that the user asked for comes first."""

    def __call__(self, feeds: dict[str, Any]) -> dict[str, Any]:
        return self.run(feeds)


class Remedy(NamedTuple):
    """If a difference goes away under `options`, it had this cause."""

    cause: str
    options: Options
    explanation: str
    advice: str


class Runtime:
    """What onnxparity needs of a runtime. Import the runtime inside the methods: they run in a worker process."""

    name: ClassVar[str] = ""
    """What follows the @, for a runtime that comes with onnxparity. Any other is named by its entry point."""
    options: ClassVar[dict[str, tuple[str, ...] | None]] = {}
    """The options that a side may set, each with its allowed values, or None for any."""

    as_written: ClassVar[Options | None] = None
    """Options under which each node runs as the file has it. Without them, nodes are run one at a time for that."""

    frugal: ClassVar[Options] = {}
    """Options under which a session keeps no copy of its weights. Pieces of a large model are run with them."""

    for_timing: ClassVar[Options] = {}
    """Options under which a session is as quick as in the user's own program. Sides are timed with them."""

    exact_integers: ClassVar[Options | None] = None
    """Options under which products of 8-bit integers do not saturate, for a runtime whose kernels may."""

    follows_links: ClassVar[bool] = False
    """Whether it opens external data behind a symbolic link, as in a Hugging Face cache. If not, it gets a copy."""

    install: ClassVar[str] = ""
    """What to tell a user whose environment lacks the runtime."""

    def version(self) -> str:
        """The runtime's name and release, for reports."""
        raise NotImplementedError

    def load(self, path: str, options: Options) -> Session:
        """Open a model. Raise `UsageError` if the fault is the user's, and anything else if it may be the model's."""
        raise NotImplementedError

    def passes(self, path: str, options: Options) -> list[str]:
        """Names that the option `disable` takes, separated by commas. List a group of passes before its members."""
        return []

    def output_shapes(self, path: str, options: Options) -> dict[str, list[int | None]]:
        """The shapes that a session declares before it runs, with None for a free size."""
        return {}

    def advice(self, passes: list[str]) -> str:
        """How a user turns these passes off, or all optimizations if none is given, in their own code."""
        return ""

    def script(self, options: Options) -> str:
        """For `--repro`: Python that computes the list `outputs` from a model's `path` and the dict `feeds`."""
        kind = type(self)
        return (
            f"from {kind.__module__} import {kind.__name__}\n\n"
            f"outputs = list({kind.__name__}().load(path, {options!r})(feeds).values())"
        )

    def remedies(self, options: Options) -> list[Remedy]:
        """Settings worth trying when this runtime, under these options, differs from another."""
        return []

    def off_the_device(self, options: Options, nodes: list[str]) -> Remedy | None:
        """The setting that leaves the nodes of these names to the CPU, if the device has one."""
        return None


def external_data(path: Path) -> list[str]:
    """List the files beside a model that hold its weights, for a runtime that does not see the disk."""
    model = path.read_bytes()
    names = {model[each.end() : each.end() + each[1][0]].decode(errors="replace") for each in _LOCATION.finditer(model)}
    inside = (name for name in sorted(names) if ".." not in Path(name).parts and not Path(name).is_absolute())
    return [name for name in inside if (path.parent / name).is_file()]


@contextmanager
def captured_log() -> Iterator[io.StringIO]:
    """Collect a runtime's log, which goes straight to file descriptor 2. The text is there once the block ends."""
    text = io.StringIO()
    with tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield text
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            log.seek(0)
            text.write(log.read().replace(b"\0", b"").decode(errors="replace"))  # on Windows it is UTF-16

"""A Triton `config.pbtxt` against the graph that it is to serve."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from onnxparity.errors import UsageError
from onnxparity.findings import Finding, Fix
from onnxparity.sides.base import Side
from onnxparity.sides.serving.messages import CONFIG_TYPES, message
from onnxparity.sides.serving.protocol import DATATYPES
from onnxparity.tensors.read import check_readable
from onnxparity.tensors.values import Spec
from onnxparity.wording import one_line, quoted


@dataclass(frozen=True)
class TritonConfig:
    path: Path
    config: Any

    @classmethod
    def read(cls, path: Path) -> "TritonConfig":
        check_readable(path)
        try:
            return cls(
                path,
                text_format.Parse(
                    _with_colons(path.read_text("utf-8-sig")), message("Config")(), allow_unknown_field=True
                ),
            )
        except (text_format.ParseError, UnicodeDecodeError) as error:
            raise UsageError(f"cannot read {path} as a Triton configuration: {one_line(error)}") from error

    @property
    def batches(self) -> bool:
        return self.config.max_batch_size > 0

    def findings(self, side: Side) -> list[Finding]:
        problems = [
            *self._entries("input", self.config.input, side.inputs),
            *self._entries("output", self.config.output, side.outputs),
        ]
        listed = {entry.name for entry in self.config.input}
        # With no inputs at all, Triton fills them in from the model.
        if listed and (missing := [name for name in side.inputs if name not in listed]):
            problems.append((f"it does not list the input {quoted(missing)}", "list every input of the model"))
        for name, spec in (side.inputs | side.outputs).items():
            if self.batches and spec.shape is not None and (not spec.shape or isinstance(spec.shape[0], int)):
                problem = f'max_batch_size is set, but "{name}" is {spec}, with no dynamic first axis'
                problems.append((problem, "export with a dynamic batch axis, or set max_batch_size: 0"))
                break
        return [Finding("invalid-model", f"In {self.path}, {problem}.", fix=Fix(fix)) for problem, fix in problems]

    def _entries(self, kind: str, entries: Any, declared: dict[str, Spec]) -> Iterator[tuple[str, str]]:
        for entry in entries:
            if (spec := declared.get(entry.name)) is None:
                yield f'the {kind} "{entry.name}" is not in the model', f"name one of {quoted(declared)}"
                continue
            wanted = next(
                (name.replace("BYTES", "STRING") for name, dtype in DATATYPES.items() if dtype == spec.dtype), None
            )
            if wanted and entry.data_type != CONFIG_TYPES.index(wanted):
                yield (
                    f'the data_type of "{entry.name}" does not match the model\'s {spec}',
                    f"write data_type: TYPE_{wanted}",
                )
            dims = list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)
            if spec.shape is None:
                continue
            own = [size if isinstance(size, int) else -1 for size in spec.shape[self.batches :]]
            if len(dims) != len(own) or any(size not in (-1, dim) for size, dim in zip(own, dims, strict=True)):
                hint = ", which leave out the batch axis" * self.batches
                yield (
                    f'"{entry.name}" has dims {dims}{hint}, but is {spec}',
                    f"write dims: {own}" if own else "write dims: [1] and reshape: { shape: [] }",
                )


def _with_colons(text: str) -> str:
    """Triton's files write `field [ {...} ]`, which protobuf can pass over as an unknown field only with a colon."""
    strings_and_comments = r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*)"""
    return re.sub(rf"{strings_and_comments}|(?<=\w)(?=\s*\[)", lambda match: match[1] or ":", text)

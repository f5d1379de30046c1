"""A Triton `config.pbtxt` against the graph that it is to serve."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from onnxparity.causes.explanation import Explanation
from onnxparity.errors import UsageError
from onnxparity.findings import Statement
from onnxparity.report import advice, evidence
from onnxparity.sides.base import Side
from onnxparity.sides.serving.messages import CONFIG_TYPES, message
from onnxparity.sides.serving.protocol import DATATYPES
from onnxparity.tensors.read import check_readable
from onnxparity.tensors.values import Spec
from onnxparity.wording import one_line


@dataclass(frozen=True)
class TritonConfig:
    path: Path
    config: Any

    @classmethod
    def read(cls, path: Path) -> "TritonConfig":
        check_readable(path)
        try:
            text = _with_colons(path.read_text("utf-8-sig"))
            return cls(path, text_format.Parse(text, message("Config")(), allow_unknown_field=True))
        except (text_format.ParseError, UnicodeDecodeError) as error:
            raise UsageError(f"cannot read {path} as a Triton configuration: {one_line(error)}") from error

    @property
    def batches(self) -> bool:
        return self.config.max_batch_size > 0

    def explanations(self, side: Side) -> list[Explanation]:
        """Explain each way in which the configuration does not fit the model."""
        return [Explanation("invalid-model", shown, fix) for shown, fix in self._misfits(side)]

    def _misfits(self, side: Side) -> Iterator[tuple[Statement, str]]:
        yield from self._in_entries("input", self.config.input, side.inputs)
        yield from self._in_entries("output", self.config.output, side.outputs)
        listed = {entry.name for entry in self.config.input}
        # With no inputs at all, Triton fills them in from the model.
        if listed and (missing := [name for name in side.inputs if name not in listed]):
            yield evidence.config_lacks_inputs(str(self.path), missing), advice.LIST_EVERY_INPUT
        for name, spec in (side.inputs | side.outputs).items():
            if self.batches and spec.shape is not None and (not spec.shape or isinstance(spec.shape[0], int)):
                yield evidence.config_cannot_batch(str(self.path), name, str(spec)), advice.BATCH_OR_NOT
                break

    def _in_entries(self, kind: str, entries: Any, declared: dict[str, Spec]) -> Iterator[tuple[Statement, str]]:
        path = str(self.path)
        for entry in entries:
            if (spec := declared.get(entry.name)) is None:
                yield evidence.config_unknown_name(path, kind, entry.name), advice.name_one_of(declared)
                continue
            types = (name.replace("BYTES", "STRING") for name, dtype in DATATYPES.items() if dtype == spec.dtype)
            if (wanted := next(types, None)) and entry.data_type != CONFIG_TYPES.index(wanted):
                yield evidence.config_other_type(path, entry.name, str(spec)), advice.write_type(wanted)
            if spec.shape is None:
                continue
            dims = list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)
            own = [size if isinstance(size, int) else -1 for size in spec.shape[self.batches :]]
            if len(dims) != len(own) or any(size not in (-1, dim) for size, dim in zip(own, dims, strict=True)):
                shown = evidence.config_other_dims(path, entry.name, dims, self.batches, str(spec))
                yield shown, advice.write_dims(own)


def _with_colons(text: str) -> str:
    """Triton's files write `field [ {...} ]`, which protobuf can pass over as an unknown field only with a colon."""
    strings_and_comments = r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*)"""
    return re.sub(rf"{strings_and_comments}|(?<=\w)(?=\s*\[)", lambda match: match[1] or ":", text)

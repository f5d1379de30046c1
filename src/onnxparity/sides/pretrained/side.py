"""A Transformers model as a side. It takes those of the other side's inputs that it knows."""

import copy
from collections.abc import Callable
from typing import Any

from onnxparity.errors import RunError
from onnxparity.sides.base import Call, Run, Side
from onnxparity.sides.pretrained.folder import Folder
from onnxparity.sides.python.side import Connection
from onnxparity.sides.pytorch.side import ModuleSide
from onnxparity.tensors.values import Spec, Values


class PretrainedSide(ModuleSide):
    def __init__(self, name: str, connection: Connection, folder: Folder) -> None:
        description = connection.call("describe")
        super().__init__(name, connection, description, None)
        self.folder, self.files = folder, folder.files
        self._known, self._usual = description["known"], description["usual"]
        self.inputs = dict.fromkeys(self._usual, Spec())

    def meet(self, other: Side, sample: Values | None) -> None:
        theirs = {} if other.is_source or other.is_recorded else other.inputs
        names = theirs or sample or self._usual
        self.inputs = {name: Spec() for name in names if name.partition(".")[0] in self._known}

    def adopt(self, sample: Values) -> Values:
        return sample

    def _arguments(self, feeds: Values) -> list[list[Any]]:
        return [[name, [name], value, True] for name, value in feeds.items()]

    def next_step(self) -> "PretrainedSide":
        later = copy.copy(self)
        later.outputs = {}
        return later

    def export(self, feeds: Values, **settings: Any) -> None:
        raise RunError("its exports are made by other tools")

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call | None:
        return None

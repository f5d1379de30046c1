"""A Transformers model as a side. It takes those of the other side's inputs that it knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from onnxparity.errors import RunError
from onnxparity.sides.folder import Folder
from onnxparity.sides.parts import Call
from onnxparity.sides.python.side import Connection
from onnxparity.sides.pytorch import ModuleSide
from onnxparity.sides.side import Run, Side
from onnxparity.tensors.values import Spec, Values


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PretrainedSide(ModuleSide):
    known: Sequence[str] = ()
    """The inputs that it can take."""
    usual: Sequence[str] = ()
    """Those that it takes if nothing says otherwise."""
    embeds_sentences: bool = False
    """Whether it gives the outputs of a sentence-transformers model, as the other side does."""

    @classmethod
    def in_folder(cls, name: str, connection: Connection, folder: Folder) -> Self:
        description = connection.call("describe")
        side, known, usual = cls.of(name, connection, description, None), description["known"], description["usual"]
        inputs = dict.fromkeys(usual, Spec())
        return replace(side, inputs=inputs, folder=folder, files=folder.files, known=known, usual=usual)

    def fitted_to(self, other: Side, sample: Values | None) -> Self:
        names = other.declared_inputs or sample or self.usual
        inputs = {name: Spec() for name in names if name.partition(".")[0] in self.known}
        has_modules = self.folder is not None and self.folder.holds(["modules.json"])
        is_asked = not other.outputs.keys().isdisjoint(["token_embeddings", "sentence_embedding"])
        return replace(self, inputs=inputs, embeds_sentences=has_modules and is_asked)

    def adopt(self, sample: Values) -> Values:
        return sample

    def _arguments(self, feeds: Values) -> list[list[Any]]:
        flag = ["embeds_sentences", ["embeds_sentences"], self.embeds_sentences, False]
        return [*([name, [name], value, True] for name, value in feeds.items()), flag]

    def next_step(self) -> "PretrainedSide":
        return replace(self, outputs={})  # a later step gives fewer

    def export(self, feeds: Values, **settings: Any) -> None:
        raise RunError("its exports are made by other tools")

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call | None:
        return None

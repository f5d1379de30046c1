"""A foreign model as a side. It runs whole and shows its inner values, and it takes the other side's layout."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.errors import RunError
from onnxparity.sides.base import Call, Classifier, Layouts, Levels, Run, Side
from onnxparity.sides.foreign.run import ForeignRun
from onnxparity.sides.python.side import Connection, Origin
from onnxparity.tensors.layout import agreement, as_code, turn_between, turned, turned_shape
from onnxparity.tensors.values import Spec, Values, is_text

_LOADERS = {
    ".keras": 'import os\n\nos.environ.setdefault("KERAS_BACKEND", {backend!r})\nimport keras\n\n'
    "model = keras.saving.load_model(path, compile=False, safe_mode=False)",
    ".joblib": "import joblib\n\nmodel = joblib.load(path)",
    ".pkl": "import joblib\n\nmodel = joblib.load(path)",
}


class ForeignSide(Side):
    states_precision = True

    def __init__(self, name: str, connection: Connection, description: dict[str, Any], origin: Origin | None) -> None:
        self.name, self.origin, self._connection = name, origin, connection
        self.files = (origin.file, *origin.other_files) if origin else ()
        self.format: str = description["format"]
        self.is_origin: bool = description["is_origin"]
        """Whether ONNX files are made from it. Its operators are then places in the user's own code."""
        self._own_inputs = _specs(description["inputs"])
        self.inputs, self.outputs = dict(self._own_inputs), _specs(description["outputs"])
        self.is_source = self.is_origin and not self.inputs
        self.narrow = np.dtype(description["narrow"]) if description["narrow"] else None
        self.bits = description["bits"]
        self.input_levels = {name: Levels(*each) for name, each in description["grids"].items()}
        self.takes_tables, self.columns = "columns" in description, description.get("columns")
        self.widest_input = 8 if self.takes_tables else 0
        self.layouts: Layouts = Layouts(description["puts_channels_last"])
        self.plan: dict[str, Any] = {}

    def ask(self, method: str, **arguments: Any) -> Any:
        """Make a request of its probe."""
        return self._connection.call(method, **arguments)

    def version(self) -> str:
        return self.ask("version")

    def run_class(self) -> type[Run]:
        return ForeignRun

    def meet(self, other: Side, sample: Values | None) -> None:
        """Take the layout of the user's sample, or else the other side's. Without inputs of its own, take theirs."""
        theirs = {} if other.is_source or other.is_recorded else other.inputs
        given = {name: Spec.of(value) for name, value in (sample or {}).items()}
        if not self._own_inputs:
            self.inputs = dict.fromkeys(theirs or given, Spec())
        for specs in (theirs, given):
            for name, twin in _twins(self._own_inputs, specs).items():
                if turn := turn_between(twin, own := self._own_inputs[name]):
                    self.layouts.inputs[name] = (turn,)
                    self.inputs[name] = replace(own, shape=turned_shape(own.shape or (), turn.inverse()))
        classes = other.fragments.unzip() if other.fragments and self.takes_tables else None
        outputs = {} if other.is_source or other.is_recorded else other.outputs
        self.plan = self.ask("plan", inputs=_declared(theirs or given), outputs=_declared(outputs), classes=classes)
        self.outputs = self.outputs or dict.fromkeys(self.plan.get("outputs", ()), Spec())
        if self.plan.get("classes") and len(self.outputs) == 2:
            self.classifier = Classifier("predict", self.plan["scores"], self.plan["classes"])

    def adopt(self, sample: Values) -> Values:
        """Take a lone array for a lone input, whatever name a converter has given that."""
        return dict(zip(self.inputs, sample.values(), strict=True)) if len(sample) == len(self.inputs) == 1 else sample

    def run(self, feeds: Values) -> Values:
        self.ask("open")
        outputs = self.ask("run", feeds=self.as_fed(feeds), plan=self.plan)
        self.outputs = self.outputs or dict.fromkeys(outputs, Spec())
        if missing := [name for name in self.outputs if name not in outputs]:
            raise RunError(f'on this input it does not return "{missing[0]}"')
        return self.as_compared(outputs)

    def as_fed(self, feeds: Values) -> Values:
        """Put the inputs into its own layout."""
        return {name: turned(value, self.layouts.inputs.get(name, ())) for name, value in feeds.items()}

    def as_compared(self, outputs: Values) -> Values:
        """Put the outputs into the other side's layout."""
        return {name: turned(value, self.layouts.outputs.get(name, ())) for name, value in outputs.items()}

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call | None:
        if self.origin is None:  # a live object cannot be built again
            return None
        file = self.origin.file.absolute()
        lines = [f"path = {str(file)!r}", f"feeds = {text_of(run.feeds)}"]
        if self.origin.function:
            lines += [f"import runpy\n\nsys.path.insert(0, {str(file.parent)!r})"]
            lines += [f"model = runpy.run_path(path)[{self.origin.function!r}]()"]
        elif loader := _LOADERS.get(file.suffix):
            lines += [loader.format(backend=self.version().rpartition(" ")[2])]
        for name, turns in self.layouts.inputs.items():
            lines += [f"feeds[{name!r}] = {as_code(f'feeds[{name!r}]', turns)}"]
        result = as_code(f"outputs[{output!r}]", self.layouts.outputs.get(output, ()))
        lines += [self.ask("script", plan=self.plan), f"result = {result}"]
        return Call("\n".join(lines), self.version(), self.origin.python)


class Unloadable(Side):
    """A file of which nothing is known, as its runtime does not load it. The other side's inputs stand in."""

    def __init__(self, name: str, path: Path, failure: RunError) -> None:
        self.name, self.files, self._failure = name, (path,), failure
        self.inputs, self.outputs = {}, {}

    def meet(self, other: Side, sample: Values | None) -> None:
        self.inputs = dict(other.inputs)

    def run(self, feeds: Values) -> Values:
        raise self._failure


def _specs(declared: Mapping[str, list[Any]]) -> dict[str, Spec]:
    return {
        name: Spec(
            dtype and np.dtype(object if dtype in ("string", "str") else dtype), None if shape is None else tuple(shape)
        )
        for name, (dtype, shape) in declared.items()
    }


def _declared(specs: Mapping[str, Spec]) -> dict[str, list[Any]]:
    return {
        name: [
            None if spec.dtype is None else "string" if is_text(spec.dtype) else spec.dtype.name,
            spec.shape and [size if isinstance(size, int) else None for size in spec.shape],
        ]
        for name, spec in specs.items()
    }


def _twins(ours: Mapping[str, Spec], theirs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Find each input among the others: by its name, or else as the first left that has its shape in some layout."""
    twins = {name: theirs[name] for name in ours if name in theirs}
    left = [spec for name, spec in theirs.items() if name not in twins]
    for name, own in ours.items():
        fitting = (
            each for each in left if turn_between(each, own) or agreement(each.shape or (), own.shape or ()) >= 0
        )
        if name not in twins and (twin := next(fitting, None)):
            twins[name] = left.pop(left.index(twin))
    return twins

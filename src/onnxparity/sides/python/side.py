"""A Python function of arrays as a side. It shows nothing but its outputs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from onnxparity.errors import RunError, UsageError
from onnxparity.files import reading
from onnxparity.formats import extra_for
from onnxparity.formats.builder import probe_of
from onnxparity.limits import BUILD_TIMEOUT
from onnxparity.scripts import UsersCodeError
from onnxparity.sides.parts import Call, Program, StatedPrecision
from onnxparity.sides.python import arguments
from onnxparity.sides.side import Run, Side
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.files import positional_name
from onnxparity.tensors.values import Spec, Values
from onnxparity.wording import one_line
from onnxparity.workers.process import MissingPackageError

BUILDER = "onnxparity.formats.builder:Builder"
_POSITIONAL = re.compile(r"^arr_(\d+)(.*)")


class Connection(Protocol):
    workspace: Workspace

    def call(self, method: str, /, **arguments: Any) -> Any: ...


class Live:
    """An object in the caller's process, which need not be picklable."""

    def __init__(self, program: object, workspace: Workspace) -> None:
        self._probe, self.workspace = probe_of(program), workspace

    def call(self, method: str, /, **arguments: Any) -> Any:
        try:
            return getattr(self._probe, method)(**arguments)
        except UsersCodeError as error:
            raise RunError(one_line(error), frames=error.frames) from error


class InWorker:
    """An object that a worker builds, and builds again after it dies."""

    def __init__(self, name: str, workspace: Workspace, python: str | None, method: str, **arguments: object) -> None:
        self._name, self.workspace, self._request = name, workspace, (method, arguments)
        self._worker = workspace.worker(BUILDER, python)
        self._built_in: int | None = None

    def call(self, method: str, /, **arguments: Any) -> Any:
        return self._worker.call(method, 0, self._build, **arguments)

    def _build(self) -> None:
        if self._built_in != self._worker.generation:
            try:
                read = self._worker.call(self._request[0], BUILD_TIMEOUT, **self._request[1])
            except MissingPackageError as error:
                extra = extra_for(error.package.partition(".")[0]) or "all"
                extra = "language,torch" if self._request[0] == "load_pretrained" else extra
                raise UsageError(f'{self._name} needs {error.package}: pip install "onnxparity[{extra}]"') from error
            except (RunError, UsageError) as error:
                raise UsageError(f"{self._name}: {error}") from error
            self._built_in = self._worker.generation
            reading(map(Path, read or ()))


@dataclass(frozen=True)
class Origin:
    file: Path
    function: str | None
    """None for a saved program."""
    python: str | None
    other_files: tuple[Path, ...] = ()


@dataclass(frozen=True)
class _Binding:
    places: dict[str, arguments.Path] = field(default_factory=dict)
    fixed: Values = field(default_factory=dict)
    """Arguments that are no tensors, and that the other side does not take. The search leaves them alone."""
    numbers: set[str] = field(default_factory=set)
    """Inputs that the other side takes as tensors, and this one as Python numbers."""
    output_names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FunctionSide(Side):
    noun: ClassVar[str] = "function"

    connection: Connection
    origin: Origin | None
    parameters: list[arguments.Parameter]
    binding: _Binding = field(default_factory=_Binding)
    their_inputs: dict[str, Spec] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, connection: Connection, description: dict[str, Any], origin: Origin | None) -> Self:
        parameters = [arguments.Parameter(*entry) for entry in description["parameters"]]
        return cls(
            name=name,
            inputs={each.name: Spec() for each in parameters if each.is_required and not each.is_variadic},
            outputs={},
            files=(origin.file,) if origin else (),
            precision=StatedPrecision(),
            program=Program(widest_float=8),
            connection=connection,
            origin=origin,
            parameters=parameters,
        )

    def fitted_to(self, other: Side, sample: Values | None) -> Self:
        """Take the inputs of the user's sample, or else those of the other side."""
        theirs = other.declared_inputs
        given = self._named(sample or {}, theirs)
        names = list(given or theirs)
        if given.keys() <= theirs.keys():
            names = list(theirs)
        elif theirs.keys() <= given.keys() and not all(arguments.by_name(name, self.parameters) for name in theirs):
            # Those that go by position must keep the other side's order.
            in_order = iter(theirs)
            names = [next(in_order) if name in theirs else name for name in given]
        binding = _Binding(arguments.place(names, self.parameters, self.noun))
        for name, path in binding.places.items():
            is_number = any(each.takes == "number" for each in self.parameters if (each.name,) == path)
            value = given[name] if name in given else np.empty(() if theirs[name].shape == () else (1,))
            if isinstance(value, np.ndarray) and not (is_number and value.ndim == 0):
                continue
            if name in theirs and value is not None:
                binding.numbers.add(name)
            else:
                binding.fixed[name] = value.item() if isinstance(value, np.ndarray) else value
        inputs = {name: Spec() for name in binding.places if name not in binding.fixed}
        return replace(self, inputs=inputs, binding=binding, their_inputs=theirs)

    def adopt(self, sample: Values) -> Values:
        named = self._named(sample, self.their_inputs)
        return {name: value for name, value in named.items() if name not in self.binding.fixed}

    def _named(self, sample: Values, theirs: dict[str, Spec]) -> Values:
        names = [each.name for each in self.parameters if each.kind.startswith("POSITIONAL")]
        if len(names) < len(sample) == len(theirs) and list(sample) == [*map(positional_name, range(len(sample)))]:
            names = list(theirs)

        def renamed(match: re.Match[str]) -> str:
            return names[int(match[1])] + match[2] if int(match[1]) < len(names) else match[0]

        return {_POSITIONAL.sub(renamed, name, 1): value for name, value in sample.items()}

    def with_output_names(self, names: dict[str, str]) -> Self:
        outputs = {names.get(name, name): spec for name, spec in self.outputs.items()}
        return replace(self, outputs=outputs, binding=replace(self.binding, output_names=names))

    def run(self, feeds: Values) -> Values:
        outputs = self._call(feeds)
        if missing := [name for name in self.outputs if name not in outputs]:
            raise RunError(f'on this input it does not return "{missing[0]}"')
        return outputs

    def _call(self, feeds: Values) -> Values:
        return self._renamed(self.connection.call("run", arguments=self._arguments(feeds)))

    def _renamed(self, outputs: dict[str, Any]) -> dict[str, Any]:
        return {self.binding.output_names.get(name, name): item for name, item in outputs.items()}

    def _arguments(self, feeds: Values) -> list[list[Any]]:
        binding = self.binding
        values = binding.fixed | feeds | {name: feeds[name].item() for name in binding.numbers & feeds.keys()}
        places = binding.places.items()
        return [[name, list(path), values[name], isinstance(values[name], np.ndarray)] for name, path in places]

    def script(self, run: Run, output: str, text_of: Callable[[Values], str]) -> Call | None:
        return self._script(_FUNCTION, text_of(run.feeds), output)

    def _script(self, template: str, calls: str, output: str) -> Call | None:
        if self.origin is None:  # a live object cannot be built again
            return None
        file, function = self.origin.file.absolute(), self.origin.function
        load = "torch.export.load({!r}).module()" if file.suffix == ".pt2" else "torch.jit.load({!r}, 'cpu')"
        build = f"module = {load.format(str(file))}"
        if function:
            path = f"sys.path.insert(0, {str(file.parent)!r})"
            build = f"{path}\n{self.noun} = runpy.run_path({str(file)!r})[{function!r}]()"
        listed = ", ".join(f"{name}={text}" if name else text for name, text in self._argument_texts())
        code = template.format(build=build, calls=calls, arguments=listed, output=list(self.outputs).index(output))
        return Call(code if function else code.removeprefix("import runpy\n\n"), self.version(), self.origin.python)

    def _argument_texts(self) -> list[tuple[str, str]]:
        """Each argument's keyword, if it needs one, and its text, for a script whose tensors are in a dict `given`."""
        binding = self.binding
        items: dict[str | int, list[tuple[arguments.Path, str]]] = {}
        for name, path in binding.places.items():
            text = repr(binding.fixed[name]) if name in binding.fixed else f"given[{name!r}]"
            items.setdefault(path[0], []).append((path[1:], text + (".item()" if name in binding.numbers else "")))
        caches = [each.name for each in self.parameters if each.takes == "cache"]
        leading = takewhile(lambda each: each.name in items and each.kind.startswith("POSITIONAL"), self.parameters)
        positional = [each.name for each in leading]
        keys = sorted(items, key=lambda key: (key not in positional, isinstance(key, str)))
        texts = {key: _nested_text(items[key], key in caches) for key in keys}
        return [("" if key in positional or isinstance(key, int) else key, text) for key, text in texts.items()]

    def version(self) -> str:
        return self.connection.call("version")


_FUNCTION = """\
import runpy


def leaves(value):
    if hasattr(value, "__array__") or not isinstance(value, (dict, list, tuple)):
        return [] if value is None else [np.array(value)]
    found = [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    is_one_array = isinstance(value, list) and not any(getattr(item, "ndim", 0) for item in value)
    return [np.array(value)] if is_one_array else found

{build}
given = {{name: array.copy() for name, array in {calls}.items()}}
result = leaves(function({arguments}))[{output}]"""


def _nested_text(items: list[tuple[arguments.Path, str]], is_cache: bool) -> str:
    if not items[0][0]:
        return items[0][1]
    keys = dict.fromkeys(path[0] for path, _ in items)
    texts = {key: _nested_text([(path[1:], text) for path, text in items if path[0] == key], False) for key in keys}
    if not all(str(key).isdecimal() for key in keys):
        return "{" + ", ".join(f"{key!r}: {text}" for key, text in texts.items()) + "}"
    layers = f"({''.join(f'{texts[key]}, ' for key in sorted(keys, key=int))})"
    return f"__import__('transformers').DynamicCache({layers})" if is_cache else layers

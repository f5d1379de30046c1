"""From `PROGRAM[@RUNTIME[:key=value,...]]`, or a live object, to a side."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import onnx

from onnxparity.errors import UsageError
from onnxparity.files import is_among
from onnxparity.formats import format_of, formats
from onnxparity.formats.builder import is_runnable
from onnxparity.graph.load import Model, load_model, model_from
from onnxparity.runtimes import built_in
from onnxparity.runtimes.ort import OnnxRuntime
from onnxparity.scripts import SCRIPT
from onnxparity.sides.engine import Engine
from onnxparity.sides.folder import (
    GENAI_CONFIG,
    HUB_PREFIX,
    Folder,
    holds_checkpoint,
    is_model_folder,
    located,
    onnx_files,
)
from onnxparity.sides.foreign import ForeignSide
from onnxparity.sides.ort_format import ort_format_side
from onnxparity.sides.pretrained.exported import exported_side
from onnxparity.sides.pretrained.side import PretrainedSide
from onnxparity.sides.python.side import Connection, FunctionSide, InWorker, Live, Origin
from onnxparity.sides.pytorch import ModuleSide
from onnxparity.sides.recording import Recording
from onnxparity.sides.serving.address import Access, Address, is_url, without_credentials
from onnxparity.sides.serving.side import ServerSide
from onnxparity.sides.side import OnnxSide, Side
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.files import READERS, check_readable, is_test_data, recorded_folder
from onnxparity.wording import listing
from onnxparity.workers.runtime import Options, Runtime

ENTRY_POINT_GROUP = "onnxparity.runtimes"
_PRECISION = {"precision": ("float16",)}
_OF_ANY_RUNTIME = {**_PRECISION, "host": None}


@dataclass(frozen=True)
class SideText:
    program: str
    runtime: str | None = None
    options: str = ""


def parse(text: str) -> SideText:
    """A file's name may hold @ or :, so the longest start of the text that names a file is the program."""
    splits = [index for index, character in enumerate(text) if character == "@"]
    if not splits or os.path.lexists(text):
        return SideText(text)
    existing = [index for index in splits if os.path.lexists(file_of(SideText(text[:index])))]
    if not existing and text[splits[-1] + 1 :].partition(":")[0] not in built_in():
        return SideText(text)
    split = (existing or splits)[-1]
    runtime, _, options = text[split + 1 :].partition(":")
    return SideText(text[:split], runtime, options)


def file_of(text: SideText) -> Path:
    script = SCRIPT.fullmatch(text.program)
    return Path(script[1] if script else recorded_folder(text.program) or text.program)


@dataclass(frozen=True)
class Opening:
    """What a side may need to open, beside its name."""

    workspace: Workspace
    trust: bool
    access: Access
    names: tuple[str, ...]
    """Of all the sides that are opened together."""


@dataclass(frozen=True)
class Kind:
    """A kind of side that is named by a text."""

    claims: Callable[[str], bool]
    """Says whether the text names one."""
    begin: Callable[[str, Opening], Callable[[], Side]]
    """Starts any worker that it needs, and gives a function that makes the side."""
    is_path: bool = True
    """Whether the text starts with the path of a file or folder."""


def open_sides(
    workspace: Workspace, *programs: object, trust: bool = False, access: Access | None = None
) -> list[Side]:
    """Open a side for each text or live object. All workers start before any model is read, so that the two overlap."""
    names = tuple(os.fspath(program) for program in programs if isinstance(program, str | os.PathLike))
    opening = Opening(workspace, trust, access or Access(), names)
    return [finish() for finish in [_begin(program, opening) for program in programs]]


def _begin(program: object, opening: Opening) -> Callable[[], Side]:
    if isinstance(program, str | os.PathLike):
        name = os.fspath(program)
        return _kind_of(name).begin(name, opening)
    if not isinstance(program, onnx.ModelProto) and is_runnable(program) and type(program).__name__ != "ONNXProgram":
        name = f"<{getattr(program, '__name__', type(program).__name__)}>"
        return partial(_python_side, name, Live(program, opening.workspace))
    return partial(_live, _as_proto(program), _engine(SideText(""), opening.workspace))


def _kind_of(name: str) -> Kind:
    return next((kind for kind in KINDS if kind.claims(name)), _ONNX_FILE)


def absolute(name: str, folder: Path = Path()) -> str:
    """Give a side's name in a form that works from any working folder."""
    return os.fspath((folder / name).absolute()) if _kind_of(name).is_path else name


def identity(name: str) -> SideText:
    """Give what names a side wherever its files lie, with no credentials."""
    if not _kind_of(name).is_path:
        return SideText(without_credentials(name))
    return replace(text := parse(name), program=Path(text.program).name)


def peek(name: str) -> tuple[list[Path], Model | None]:
    """Find a side's files without opening it, and read its model if it is an ONNX file."""
    if (kind := _kind_of(name)) is _ONNX_FILE:
        return list((model := load_model(Path(parse(name).program))).files), model
    path = file_of(parse(name))
    return [] if not kind.is_path else list(path.rglob("*")) if path.is_dir() else [path, *_weights_beside(path)], None


def _server(name: str, opening: Opening) -> Callable[[], Side]:
    return partial(ServerSide.of, Address.of(name, opening.access), opening.workspace)


def _recording(name: str, opening: Opening) -> Callable[[], Side]:
    text = parse(name)
    if text.runtime not in (None, "recording"):
        raise UsageError(f"{text.program} is a recording, which no runtime runs: leave out @{text.runtime}")
    if "python" in (options := _options(text, _PRECISION)):
        raise UsageError(f"{text.program} is a recording, which no Python runs: leave out python=")
    is_float16 = "precision" in options
    return partial(Recording.of, name, Path(text.program), is_float16=is_float16)


def _onnx_file(name: str, opening: Opening) -> Callable[[], Side]:
    text = parse(name)
    return partial(_from_file, name, Path(text.program), _engine(text, opening.workspace))


def _ort_format(name: str, opening: Opening) -> Callable[[], Side]:
    text = parse(name)
    return partial(ort_format_side, name, Path(text.program), _engine(text, opening.workspace))


def _suffix(name: str) -> str:
    return Path(parse(name).program).suffix.lower()


def _is_python(name: str) -> bool:
    return bool(SCRIPT.fullmatch(parse(name).program)) or format_of(Path(parse(name).program)) is not None


def _python_side(name: str, connection: Connection, origin: Origin | None = None) -> Side:
    """Have the object built, and learn what it is."""
    description = connection.call("describe")
    kind = ForeignSide if "format" in description else ModuleSide if "modules" in description else FunctionSide
    return kind.of(name, connection, description, origin)


def _python_in_worker(name: str, opening: Opening) -> Callable[[], Side]:
    text = parse(name)
    if text.runtime not in (None, *(each.name for each in formats())):  # the file itself says what runs it
        raise UsageError(f"{text.program} is not an ONNX model, so it does not run on @{text.runtime}")
    path, script = file_of(text), SCRIPT.fullmatch(text.program)
    check_readable(path)
    if (format := format_of(path)) and format.holds_pickles and not opening.trust:
        raise UsageError(
            f"{path} holds pickles, which can run any code when loaded: pass --trust if you trust the file"
        )
    function = (script[2] or "build") if script else None
    options = _options(text, format.options if format else {})
    origin = Origin(path, function, options.pop("python", None), _weights_beside(path))
    loading = {"method": "load", "trust": opening.trust, "options": options}
    request = {"method": "build", "function": function} if script else loading
    return partial(
        _python_side, name, InWorker(name, opening.workspace, origin.python, path=str(path), **request), origin
    )


def _weights_beside(path: Path) -> tuple[Path, ...]:
    if not ((format := format_of(path)) and format.weights_suffix):
        return ()
    if not (weights := path.with_suffix(format.weights_suffix)).is_file():
        raise UsageError(f"{path} keeps its weights in {weights}, which is missing: put it beside the model")
    if weights.stat().st_size:  # a model may have none
        check_readable(weights)
    return (weights,)


def _is_pretrained(name: str) -> bool:
    text = parse(name)
    path = Path(text.program)
    is_exported = any(path.glob("*.onnx")) or (path / GENAI_CONFIG).exists()
    # Many repositories have exports in a subfolder, beside the checkpoint that they are known for.
    is_exported = is_exported or bool(onnx_files(path) and (text.runtime or not holds_checkpoint(path)))
    return is_model_folder(path) and (text.runtime == "torch" or not is_exported)


def _is_ambiguous(name: str) -> bool:
    """Say whether a folder holds both a checkpoint and an export, and no runtime tells which is meant."""
    text = parse(name)
    path = Path(text.program)
    return text.runtime is None and is_model_folder(path) and holds_checkpoint(path) and any(path.glob("*.onnx"))


def _checkpoint_beside_export(name: str, opening: Opening) -> Callable[[], Side]:
    """Open the folder's checkpoint, if the other side is its export."""
    folder = Path(name)
    exports = sorted(folder.glob("*.onnx"))
    for other in map(parse, opening.names):
        is_the_export = other.runtime not in (None, "torch") and is_among(Path(other.program), [folder])
        if is_the_export or is_among(Path(other.program), exports):
            return _pretrained(name, opening)
    raise UsageError(
        f"{name} holds both a checkpoint and {listing([file.name for file in exports])}: "
        f"type {name}@torch for the checkpoint, or {name}@ort for the export"
    )


def _pretrained(name: str, opening: Opening) -> Callable[[], Side]:
    text = parse(name)
    if text.runtime not in (None, "torch"):
        raise UsageError(f"{text.program} runs in PyTorch, not on @{text.runtime}")
    python = _options(text, {}).get("python")
    folder = Folder.read(located(text.program, with_code=opening.trust))
    if not any(folder.path.glob("*.safetensors")):
        if holds_checkpoint(folder.path):
            raise UsageError(f"{text.program} has no .safetensors file: save its checkpoint again in that format")
        lacking = "" if any(folder.path.glob("*.onnx")) else ", and no .onnx file"
        raise UsageError(f"{text.program} has no weights: no .safetensors file{lacking}")
    connection = InWorker(
        name, opening.workspace, python, "load_pretrained", path=str(folder.path), trust=opening.trust
    )
    return partial(PretrainedSide.in_folder, name, connection, folder)


def _exported_folder(name: str, opening: Opening) -> Callable[[], Side]:
    text = parse(name)
    runtime = _runtime(text.runtime)
    options = _options(text, {**_OF_ANY_RUNTIME, **runtime.options, "variant": None})
    variant, engine = options.pop("variant", None), Engine(runtime, options, opening.workspace)
    return partial(exported_side, Folder.read(Path(text.program)), partial(_from_file, name, engine=engine), variant)


def is_recording(name: str) -> bool:
    path = Path(parse(name).program)
    is_folder = is_test_data(path) or (path.is_dir() and any(path.glob("*.json")) and not is_model_folder(path))
    is_one_model = "#" in name and recorded_folder(name) not in (None, name)
    return not is_url(name) and (path.suffix.lower() in READERS or is_folder or is_one_model)


_ONNX_FILE = Kind(lambda name: _suffix(name) == ".onnx" and Path(parse(name).program).is_file(), _onnx_file)
KINDS = (
    _ONNX_FILE,
    Kind(is_url, _server, is_path=False),
    Kind(lambda name: name.startswith(HUB_PREFIX), _pretrained, is_path=False),
    Kind(_is_pretrained, _pretrained),
    Kind(_is_ambiguous, _checkpoint_beside_export),
    Kind(lambda name: is_model_folder(Path(parse(name).program)), _exported_folder),
    Kind(is_recording, _recording),
    Kind(_is_python, _python_in_worker),
    Kind(lambda name: _suffix(name) == ".ort", _ort_format),
)
"""The first that claims a text opens it. Any other text names an ONNX file."""


def _from_file(name: str, path: Path, engine: Engine) -> OnnxSide:
    model = load_model(path)
    data = model.files[1:]
    is_symlinked = bool(data) and any(file.is_symlink() for file in (path, *path.parent.iterdir()))
    # onnx's own loader refuses linked data, and reads to the end of the file where no length is given.
    is_unusual = is_symlinked or model.lacks_lengths or any(file.stat().st_nlink > 1 for file in data)
    has_odd_name = not str(path.absolute()).isprintable()  # runtimes take only a path that is UTF-8
    if has_odd_name or (is_unusual and not engine.runtime.follows_links):
        return OnnxSide.of(name, model, engine.workspace.staged(model), engine)
    return OnnxSide.of(name, model, path.absolute(), engine)


def _as_proto(program: Any) -> onnx.ModelProto:
    if isinstance(program, onnx.ModelProto):
        copy = onnx.ModelProto()
        copy.CopyFrom(program)
        return copy
    if type(program).__name__ == "ONNXProgram":  # what `torch.onnx.export` returns
        return _as_proto(program.model)
    if type(program).__module__.startswith("onnx_ir"):
        import onnx_ir

        copy = onnx_ir.to_proto(program)
        for tensor in copy.graph.initializer:  # only the live model knows which folder its external data is in
            if tensor.external_data:
                tensor.raw_data = program.graph.initializers[tensor.name].const_value.tobytes()
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
        return copy
    raise UsageError(f"a side is a path, a string, a model or a function, not {type(program).__name__}")


def _live(proto: onnx.ModelProto, engine: Engine) -> OnnxSide:
    name = f"<{proto.graph.name or 'model'}>"
    model = model_from(proto, Path(name))
    return OnnxSide.of(name, model, engine.workspace.staged(model), engine)


def _engine(text: SideText, workspace: Workspace) -> Engine:
    runtime = _runtime(text.runtime)
    return Engine(runtime, _options(text, {**_OF_ANY_RUNTIME, **runtime.options}), workspace)


def _runtime(name: str | None) -> Runtime:
    if name is None:
        return OnnxRuntime()
    if name in built_in():
        return built_in()[name]()
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise UsageError(f"there is no runtime @{name}, only {listing([*built_in(), *sorted(plugins.names)], 20)}")
    try:
        return plugins[name].load()()
    except Exception as error:
        raise UsageError(f"the runtime @{name} ({plugins[name].value}) does not load: {error}") from error


def _options(text: SideText, own: Mapping[str, tuple[str, ...] | None]) -> Options:
    """Read a side's options. `own` are those that it takes, each with its allowed values, or None for any."""
    known = {**own, "python": None}
    options: Options = {}
    for item in filter(None, text.options.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals and options:  # a further item of a list, as in disable=A,B
            key = next(reversed(options))
            value = f"{options[key]},{item.strip()}"
        if key not in known:
            raise UsageError(f"@{text.runtime} has no option {key!r}, only {listing(known, 20)}")
        if not value or value not in (known[key] or [value]):
            raise UsageError(f"{key}={value} is not allowed: it takes {listing(known[key] or ['a value'], last='or')}")
        options[key] = value
    if "python" in options and "host" not in options:
        options["python"] = os.path.expanduser(options["python"])  # noqa: PTH111  (a bare name is found on PATH)
    return options

"""Recording what a program feeds its models, and what they return."""

import inspect
import os
import subprocess
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from onnxparity.errors import UsageError
from onnxparity.files import temporary_folder
from onnxparity.inputs.load import sample_of
from onnxparity.limits import DEFAULT_RECORDING_BYTES
from onnxparity.recordings import manifest
from onnxparity.recordings.hooks import Recorder
from onnxparity.recordings.manifest import Manifest
from onnxparity.recordings.program import cannot_start, nothing_recorded, recording_variables
from onnxparity.recordings.writer import Writer
from onnxparity.tensors.files import positional_name
from onnxparity.tensors.values import Values, flatten
from onnxparity.wording import count, listing

_SECONDS_TO_END = 5.0
"""For a program that was asked to end, before it is killed."""


@contextmanager
def record(folder: str | os.PathLike[str], *modules: Any, limit: int = DEFAULT_RECORDING_BYTES) -> Iterator[None]:
    """Record each call of an ONNX Runtime session during the block, in threads and Python child processes too.

    Args:
        folder: Where to write the recording. It is new or empty, or holds an earlier recording to replace.
        modules: PyTorch modules whose calls are recorded as well, each under the name of its class.
        limit: The bytes that each process may write. Past that, an even share of the calls is kept.

    Raises:
        UsageError: If the folder holds other files, or the block ends and no call was recorded.
    """
    path = Path(folder).absolute()
    if not all(hasattr(module, "register_forward_hook") for module in modules):
        raise UsageError("record takes PyTorch modules after the folder. Sessions are recorded without being named")
    settings = {"folder": str(path), "limit": limit}
    manifest.begin(path)
    try:
        with ExitStack() as undo:
            undo.enter_context(_variables(recording_variables(settings, undo.enter_context(temporary_folder()))))
            recorder = Recorder(settings)
            undo.callback(recorder.stop)
            recorder.start()
            names = [type(module).__name__ for module in modules]
            for place, (name, module) in enumerate(zip(names, modules, strict=True)):
                _listen_to(module, f"{name}.{place}" if names.count(name) > 1 else name, recorder.open_writer(), undo)
            yield
    finally:
        written = manifest.finish(path)
    if not written.calls:
        raise UsageError(nothing_recorded(written.skipped))
    for note in notes_on(written):
        warnings.warn(note, stacklevel=3)


@contextmanager
def _variables(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _listen_to(module: Any, name: str, writer: Writer, undo: ExitStack) -> None:
    """Record a module's tensors, with its inputs under the names of the parameters of `forward`."""
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    forward, own = module.forward, vars(module).get("forward")

    def recorded(*arguments: Any, **named: Any) -> Any:
        names = [*positional, *map(positional_name, range(len(positional), len(arguments)))]
        inputs = _tensors(dict(zip(names, arguments, strict=False)) | named)  # first, as it may work in place
        result = forward(*arguments, **named)
        writer.add(name, inputs, _tensors(result))
        return result

    # Unlike a hook, this also sees a program that calls `forward` itself.
    recorded.__dict__["__wrapped__"] = forward
    module.forward = recorded
    undo.callback(lambda: setattr(module, "forward", own) if own else delattr(module, "forward"))


def _tensors(values: Any) -> Values:
    named = sample_of(tuple(values) if isinstance(values, list) else values, {})
    return dict(flatten({name: each for name, each in named.items() if hasattr(each, "shape")}))


def record_command(folder: Path, command: Sequence[str], limit: int, tell: Callable[[str], None]) -> int:
    """Run a program with its own input and output, record it, and give its exit code."""
    manifest.begin(folder)
    try:
        with temporary_folder() as scratch:
            variables = recording_variables({"folder": str(folder.absolute()), "limit": limit}, scratch)
            code = _exit_code(command, os.environ | variables)
    finally:
        written = manifest.finish(folder)
    if not (written.calls or code):
        raise UsageError(nothing_recorded(written.skipped))
    for line in [recorded(folder, written), *notes_on(written)] if written.calls else [NO_RECORDING]:
        tell(line)
    return code if code >= 0 else 128 - code


def _exit_code(command: Sequence[str], environment: dict[str, str]) -> int:
    try:
        process = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise cannot_start(command, error) from error
    try:
        while process.returncode is None:
            with suppress(KeyboardInterrupt):  # which reaches the program too, and is for that to act on
                process.wait()
        return process.returncode
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_END)
        process.kill()


def notes_on(written: Manifest) -> list[str]:
    return [note for model in dict.fromkeys([*written.models, *written.skipped]) for note in written.notes(model)]


# What the report says

NO_RECORDING = "The program failed before any call was recorded."


def recorded(folder: Path, written: Manifest) -> str:
    told = (f"{count(len(written.calls_of(model)), 'call')} of {model}" for model in written.models)
    return f"Recorded in {folder}: {listing(told, 20)}."

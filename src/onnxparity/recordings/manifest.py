"""A recording's manifest: its fields, how it is read, and how it is made from the calls of running processes."""

from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec

from onnxparity import system
from onnxparity.errors import UsageError
from onnxparity.files import write_text
from onnxparity.limits import MAX_MANIFEST_BYTES
from onnxparity.recordings.writer import RUNNING, TENSORS
from onnxparity.tensors.files import MANIFEST, read_text
from onnxparity.wording import count, one_line

VERSION = 1


class Raw(msgspec.Struct, frozen=True):
    """A file of little-endian values in row-major order, with no header."""

    file: str
    dtype: str
    shape: tuple[int, ...]


Tensor = str | Raw
"""A text is the path of a .npy file."""
Tensors = dict[str, Tensor | list[Tensor]]
"""A list is a sequence."""


class Call(msgspec.Struct, omit_defaults=True):
    model: str
    id: int | str
    inputs: Tensors = {}
    outputs: Tensors = {}
    thread: int = 0
    """Which of the program's threads or processes made it."""

    def tensors(self) -> list[Tensor]:
        values = (*self.inputs.values(), *self.outputs.values())
        return [tensor for value in values for tensor in (value if isinstance(value, list) else [value])]


class Manifest(msgspec.Struct, omit_defaults=True, kw_only=True):
    version: int
    precision: str | None = None
    kept_one_in: dict[str, int] = {}
    """For each model of which only a share of the calls is kept."""
    skipped: dict[str, str] = {}
    """For each model with calls that could not be recorded, why."""
    calls: list[Call]

    def calls_of(self, model: str) -> list[Call]:
        return [call for call in self.calls if call.model == model]

    @property
    def models(self) -> list[str]:
        """In the order of their first calls."""
        return list(dict.fromkeys(call.model for call in self.calls))

    def notes(self, model: str) -> list[str]:
        """Say what is missing of a model's calls."""
        notes = [not_recorded(model, self.skipped[model])] if model in self.skipped else []
        if every := self.kept_one_in.get(model):
            notes.append(thinned(model, len(self.calls_of(model)), every))
        return notes


class _Version(msgspec.Struct):
    version: int


class _Running(msgspec.Struct):
    """A call as its process has written it."""

    process: str
    time: float
    every: int
    call: Call


def read_manifest(folder: Path) -> Manifest:
    """Read a recording's manifest or, if its program was cut short, what that has left."""
    if (running := _of_running(folder)).calls:
        return running
    path = folder / MANIFEST
    if path.is_file() and path.stat().st_size > MAX_MANIFEST_BYTES:
        raise UsageError(f"{path} is larger than {MAX_MANIFEST_BYTES >> 20} MB: record fewer calls")
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Version).version) > VERSION:
            raise UsageError(f"{path} has version {version}, from a later release: upgrade onnxparity")
        return msgspec.json.decode(text, type=Manifest)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a recording's manifest: {one_line(error)}") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is cut off or damaged: {one_line(error)}") from error


def begin(folder: Path) -> None:
    """Make a folder ready for calls. An earlier recording in it stays until there is a new one."""
    try:
        others = [entry.name for entry in folder.iterdir()] if folder.exists() else []
        if others and not ({MANIFEST} <= set(others) <= {MANIFEST, RUNNING, TENSORS}):
            raise UsageError(f"will not record into {folder}: it holds other files. Name a new folder")
        if others:
            read_manifest(folder)  # one that is not ours must not be replaced
            finish(folder)
        for subfolder in (RUNNING, TENSORS):
            (folder / subfolder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot record into {folder}: {error.strerror}") from error
    if not (folder / MANIFEST).exists():
        _write(folder, Manifest(version=VERSION, calls=[]))


def finish(folder: Path) -> Manifest:
    """Put the calls of the processes into the manifest, in place of any earlier ones, and give those alone."""
    manifest, earlier = _of_running(folder), Manifest(version=VERSION, calls=[])
    with suppress(UsageError):
        earlier = msgspec.json.decode(read_text(folder / MANIFEST), type=Manifest)
    if manifest.calls:
        _write(folder, manifest)
    system.remove(folder / RUNNING)
    if manifest.calls or not earlier.calls:
        used = {tensor for call in manifest.calls for tensor in call.tensors()}
        for file in (folder / TENSORS).glob("*"):
            if f"{TENSORS}/{file.name}" not in used:
                system.remove(file)
    if not (manifest.calls or earlier.calls):
        for name in (MANIFEST, TENSORS):
            system.remove(folder / name)
    return manifest


def _write(folder: Path, manifest: Manifest) -> None:
    """Write it with one call on each line."""
    head = msgspec.json.encode(msgspec.structs.replace(manifest, calls=[])).decode().removesuffix("]}")
    calls = ",\n".join(msgspec.json.encode(call).decode() for call in manifest.calls)
    write_text(folder / MANIFEST, f"{head}\n{calls}\n]}}\n")


def _of_running(folder: Path) -> Manifest:
    """Join the processes' calls in the order of time. A later process numbers its calls on from an earlier one."""
    written, skipped = [], {}
    for file in (folder / RUNNING).glob("*"):
        with suppress(OSError, msgspec.DecodeError):  # a process that was killed leaves its last file half written
            if file.suffix == ".json":
                written.append(msgspec.json.decode(file.read_bytes(), type=_Running))
            else:
                model, reason = msgspec.json.decode(file.read_bytes(), type=tuple[str, str])
                skipped[model] = one_line(reason)
    written.sort(key=lambda each: (each.time, each.call.id))
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for each in written:  # of which the last of each process is always kept
        total = totals[each.call.model]
        total[each.process] = max(total[each.process], int(each.call.id) + 1)
    firsts = {
        (model, process): sum(list(total.values())[:place])
        for model, total in totals.items()
        for place, process in enumerate(total)
    }
    threads: dict[tuple[str, int], int] = {}
    kept_one_in: dict[str, int] = {}
    for each in written:
        call = each.call
        call.id = firsts[call.model, each.process] + int(call.id)
        call.thread = threads.setdefault((each.process, call.thread), len(threads))
        kept_one_in[call.model] = max(kept_one_in.get(call.model, 1), each.every)
    kept = Counter(each.call.model for each in written)
    kept_one_in = {model: every for model, every in kept_one_in.items() if kept[model] < totals[model].total()}
    return Manifest(version=VERSION, kept_one_in=kept_one_in, skipped=skipped, calls=[each.call for each in written])


# What the report says


def not_recorded(model: str, reason: str) -> str:
    return f"Some calls of {model} were not recorded, as {reason}."


def thinned(model: str, kept: int, every: int) -> str:
    share = f"one in {every:,}, and the last ones" if every > 1 else "the first and the last ones"
    return f"To stay under its limit on disk, the recording keeps {count(kept, 'call')} of {model}: {share}."

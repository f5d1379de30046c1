"""The one guard on all that a run writes: no output takes the place of another, or of a file that the run reads."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from onnxparity.commands.app.program import words_of
from onnxparity.commands.fixed_folder import check_new_folder, takes_a_folder
from onnxparity.commands.sound import sound_files
from onnxparity.errors import UsageError
from onnxparity.files import is_among, reading, sums_path_of, to_be_replaced
from onnxparity.graph.saving import data_path_of
from onnxparity.inputs.load import files_of, would_be_a_sample
from onnxparity.options import CommandOptions, Options, path_of, several
from onnxparity.report.saved import is_report
from onnxparity.repro.folders import check_folder, files_of_reproductions
from onnxparity.scripts import imported_by, watching
from onnxparity.sides.folder import Folder
from onnxparity.sides.opening import file_of, is_recording, parse, peek
from onnxparity.sides.serving.address import is_url
from onnxparity.tensors.files import check_format

_SETTINGS = (".codes", ".jinja", ".json", ".model", ".py", ".spm", ".tiktoken", ".txt")
"""Of the files in a model's folder from which Transformers may read a configuration, a tokenizer or a processor."""


@contextmanager
def guarded(
    options: Options, sides: Sequence[object], inputs: Sequence[object], model: Path | None = None
) -> Iterator[None]:
    """Refuse an output that cannot or may not be written. `model` is where the job writes one.

    That comes before the block, so that no work is lost. Only what a script reads is learned as the block runs.
    """
    if (fix := path_of(options.fix)) and len(sides) == 2 and takes_a_folder(sides[1], fix, is_app=bool(options.app)):
        check_new_folder(fix, [file_of(parse(str(side))) for side in sides if isinstance(side, str | Path)])
        options = replace(options, fix=None)
    if not (outputs := _outputs(options, model)):
        yield
        return
    names = [os.fspath(side) for side in sides if isinstance(side, str | os.PathLike) and not is_url(str(side))]
    with watching(None):  # a guard around this one would take the look at an earlier report for a use of it
        for path in outputs:
            if any(would_be_a_sample(path, source) for source in (*inputs, *filter(is_recording, names))):
                raise UsageError(f"will not write {path}: the next run would take it for a sample")
        existing = [path for path in outputs if path.is_file()]
        unknown = [path for path in existing if path.stat().st_size and not is_report(path)]
        with to_be_replaced(existing):
            if existing:
                reading(_named(options, names, inputs))
        if unknown:  # an earlier report of ours may lie in any folder, and is no part of what that holds
            _spare_contents(unknown, options, names, inputs)
    with to_be_replaced(existing), watching(lambda file: reading([file])) if existing else nullcontext():
        yield


def _outputs(options: Options, model: Path | None) -> list[Path]:
    """List every file that the run may write, and refuse those that have no place of their own."""
    arrays, reports = [path_of(options.output)], [path_of(options.html)]
    if isinstance(options, CommandOptions):
        arrays.append(options.save_input)
        reports += [options.json, options.jsonl, options.jsonl and sums_path_of(options.jsonl), options.junit]
    models = list(filter(None, (model, path_of(options.fix))))
    files = [*filter(None, arrays + reports), *models, *map(data_path_of, models)]
    repro, wav = path_of(options.repro), path_of(options.wav)
    in_folders = (files_of_reproductions(repro) if repro else []) + (sound_files(wav) if wav else [])

    places = [path.resolve() for path in filter(None, (*files, *in_folders, repro))]
    for path in (*files, *in_folders):
        if places.count(path.resolve()) > 1:
            raise UsageError(f"{path} is named for two different outputs")
        if path.is_dir():
            raise UsageError(f"cannot write {path}: it is a folder")
    for path in filter(None, (*files, repro, wav)):
        if not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    for path in filter(None, arrays):
        check_format(path)
    if wav and wav.is_file():
        raise UsageError(f"cannot write {wav}: it is a file")
    if repro:
        check_folder(repro)
    return files + in_folders


def _named(options: Options, sides: list[str], inputs: Sequence[object]) -> Iterator[Path]:
    """Give the files that the request itself names, and those that its scripts import."""
    texts = list(map(parse, sides))
    of_runtimes = [item.rpartition("=")[2] for text in texts for item in text.options.split(",")]  # as in library=
    of_options = [options.accept, options.ca_cert, options.classes, options.triton_config, *measuring_sources(options)]
    of_options += [word.rpartition("=")[2] for word in words_of(options.app)] if options.app else []
    for source in (*(text.program for text in texts), *of_runtimes, *of_options, *inputs):
        if isinstance(source, str | os.PathLike) and not Path(source).is_dir():
            yield from (*files_of(source), *imported_by(source))


def measuring_sources(options: Options) -> list[object]:
    """List what the options name to prepare the samples and to measure the answers."""
    return [options.labels, options.preprocess, *several(options.metric)]


def _spare_contents(outputs: list[Path], options: Options, sides: list[str], inputs: Sequence[object]) -> None:
    """Refuse the files that come with those which are named: a folder's, a model's weights, and its tokenizer."""
    files = [file for source in inputs for file in files_of(source)]
    folders = [Path(options.tokenizer)] if options.tokenizer else []
    for side in sides:
        path = file_of(parse(side))
        files += path.rglob("*") if options.app else path.glob("*")
        for name in map(str, path.glob("*.onnx")) if path.is_dir() else [side]:
            with suppress(UsageError):  # opening the side will tell the user
                files += peek(name)[0]
        with suppress(UsageError):
            folders += [around.path] if (around := Folder.around(path)) else []
    with to_be_replaced(outputs):
        reading(files)
    for folder in folders:
        settings = [file for file in folder.glob("*") if file.suffix.lower() in _SETTINGS]
        for path in outputs:
            if is_among(path, settings):
                raise UsageError(f"will not write {path}: it is a part of the model in {folder}")

"""What a sweep goes through: the samples of a data set, or the pairs in a list."""

import csv
import hashlib
import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.inputs.load import Files, files_of
from onnxparity.inputs.samples import Request, SampleKey, Samples, pair_up
from onnxparity.inputs.tables import names_a_table
from onnxparity.options import Options
from onnxparity.report.saved import is_report
from onnxparity.scripts import imported_by, watching
from onnxparity.sides.opening import absolute, identity, is_recording, open_sides, parse, peek
from onnxparity.sides.serving.address import without_credentials
from onnxparity.sides.side import Side
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.files import checksum, read_text, recorded_folder
from onnxparity.tensors.values import Values, flatten

_COLUMNS = ("reference", "candidate", "inputs")


@dataclass(frozen=True)
class Item:
    name: str
    digest: str
    """Of its content, by which a later run knows it again."""
    sides: tuple[str, str]
    """With absolute paths, since a worker has another working folder."""
    inputs: Values | str | UsageError | None
    """A sample, or why it could not be read; for a pair, what `--inputs` would take."""
    imports: str = ""
    """The digest of the files that its scripts import."""
    key: SampleKey | None = None
    """That by which a sample finds its answer in a recording."""
    source: str | None = None
    """The file of texts or the table, or the sounds, that the sample was made from to suit the sides."""
    is_prompt: bool = False
    """Whether it is texts or a sound, which only its source can replay."""


class DataSet:
    unit = "sample"

    def __init__(self, reference: str, candidate: str, inputs: str, options: Options) -> None:
        self._sides, self._inputs, self._options = (absolute(reference), absolute(candidate)), inputs, options
        self._notes: list[str] = []
        for side in (reference, candidate):
            if is_recording(side) and not recorded_folder(side):
                raise UsageError(f"{side} is a recording whose answers have no ids: `compare` goes through them")
        peeked = [peek(reference), peek(candidate)]
        declared = ({name: model.graph.spec(name) for name in model.graph.inputs} for _, model in peeked if model)
        self._reader = Files(
            next(declared, {}), options.preprocess, models=[model.files[0] for _, model in peeked if model]
        )
        self.digest = _digest(self._sides, [file for files, _ in peeked for file in files])
        self._imports = _imports_of(self._sides)

    def sources(self) -> tuple[list[str], list[object]]:
        """List all the sides, and all the inputs."""
        return list(self._sides), [self._inputs]

    def notes(self) -> list[str]:
        return self._reader.notes() + self._notes

    def __iter__(self) -> Iterator[Item]:
        is_for_the_sides = names_a_table(self._inputs) or Request.of(self._inputs, self._options).prompts
        return self._as_the_sides_take_them() if is_for_the_sides else self._as_they_are()

    def _as_the_sides_take_them(self) -> Iterator[Item]:
        """Tokenize the texts, or split the table. Only the sides know how, so they are opened here too."""
        options, source = self._options, str(Path(self._inputs).absolute())
        with Workspace(options.timeout, options.memory) as workspace:
            sides = open_sides(workspace, *self._sides, trust=options.trust, access=options.access)
            samples = paired_for_a_sweep(sides, self._inputs, options)
            is_prompt = bool(samples.request.prompts)
            for number, sample in enumerate(samples.values(), 1):
                is_sound = samples.language.hears
                name = samples.name(number) if is_sound else f"{self._inputs}#{number}"
                digest = checksum(flatten(_arrays(sample)))
                yield Item(name, digest, self._sides, sample, self._imports, (number - 1, None), source, is_prompt)
            self._notes = (
                samples.notes + samples.files.notes() + ([] if is_prompt or options.batch_size else [ROW_BY_ROW])
            )

    def _as_they_are(self) -> Iterator[Item]:
        for place, (name, sample) in enumerate(self._reader.named_samples(self._inputs)):
            digest = "" if isinstance(sample, UsageError) else checksum(flatten(_arrays(sample)))
            yield Item(name, digest, self._sides, sample, self._imports, (place, self._reader.id_of(name)))


def paired_for_a_sweep(sides: list[Side], source: str, options: Options) -> Samples:
    request = Request.of(source, options, sides)
    is_by_row = not (request.prompts or request.batch_size)
    return pair_up(sides[0], sides[1], replace(request, batch_size=1) if is_by_row else request)


class Pairs:
    """A CSV file whose first line names its columns. Its paths start from its own folder."""

    unit = "pair"
    digest = ""

    def __init__(self, path: Path, inputs: str | None) -> None:
        text = read_text(path, save_as="CSV in UTF-8").lstrip()
        # Spreadsheets separate with semicolons where the comma is a decimal sign. The first line has no other.
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        try:
            file = io.StringIO(text or "\n")
            header, *lines = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        except csv.Error as error:
            raise UsageError(f"cannot read {path} as CSV: {error}") from error
        columns = [name.strip().lower() for name in header]
        columns = ["inputs" if name == "input" else name for name in columns]
        if any(columns.count(name) != 1 for name in _COLUMNS[:2]):
            raise UsageError(
                f"the first line of {path} should name its columns: reference,candidate and perhaps inputs"
            )
        self._path, self._items = path, []
        for number, line in enumerate(lines, 2):
            cells = dict(zip(columns, map(str.strip, line), strict=False))
            if not "".join(line).strip():
                continue
            if missing := [name for name in _COLUMNS[:2] if not cells.get(name)]:
                raise UsageError(f"row {number} of {path} has no {missing[0]}")
            if "".join(line[len(columns) :]).strip():
                raise UsageError(
                    f"row {number} of {path} should have one cell for each column; quote any {delimiter!r} in a cell"
                )
            name = " vs ".join(without_credentials(cells[key]) for key in _COLUMNS[:2])
            sides = (absolute(cells["reference"], path.parent), absolute(cells["candidate"], path.parent))
            given = path.parent / cells["inputs"] if cells.get("inputs") else inputs and Path(inputs)
            name += f" on {cells['inputs']}" if cells.get("inputs") else ""
            self._items.append(Item(name, "", sides, str(given.absolute()) if given else None))
        if not self._items:
            raise UsageError(f"{path} lists no pair")

    def sources(self) -> tuple[list[str], list[object]]:
        sides = dict.fromkeys(side for item in self._items for side in item.sides)
        return list(sides), [self._path, *dict.fromkeys(item.inputs for item in self._items)]

    def notes(self) -> list[str]:
        return []

    def __iter__(self) -> Iterator[Item]:
        for item in self._items:
            imports = _imports_of(item.sides, item.inputs)
            yield replace(item, digest=_digest(item.sides, _files_of(item)), imports=imports)


def items_of(
    reference: str | None, candidate: str | None, inputs: str | None, pairs: Path | None, options: Options
) -> DataSet | Pairs:
    if pairs and not reference:
        return Pairs(pairs, inputs)
    if reference and candidate and not inputs:
        inputs = next(filter(recorded_folder, (reference, candidate)), None)
    if reference and candidate and inputs and not pairs:
        return DataSet(reference, candidate, inputs, options)
    raise UsageError("sweep takes either two sides and --inputs, or --pairs FILE")


def _files_of(item: Item) -> list[Path]:
    files = files_of(item.inputs)
    for side in item.sides:
        try:
            files += peek(side)[0]
        except UsageError:  # the pair's own row will say what is wrong with it
            files += files_of(parse(side).program)
    return files


def _imports_of(sides: tuple[str, str], inputs: object = None) -> str:
    sources = [*(parse(side).program for side in sides), inputs]
    return digest_of([], [file for source in sources for file in imported_by(source)])


def _digest(sides: tuple[str, str], files: list[Path]) -> str:
    """Of what the sides are, and not of where they lie, so that a sweep can go on in another checkout."""
    return digest_of([repr((text.program, text.runtime, text.options)) for text in map(identity, sides)], files)


def digest_of(texts: list[str], files: list[Path]) -> str:
    """Reports are left out, as a model's folder may be where the sweep writes its own."""
    digest = hashlib.sha256("".join(texts).encode(errors="backslashreplace"))
    with watching(None):  # a look at an output is no use of it
        for file in files:
            with suppress(OSError), file.open("rb") as opened:
                if not is_report(file):
                    digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()[:16]


def _arrays(sample: Values) -> Values:
    return {name: value if isinstance(value, list | dict) else np.asarray(value) for name, value in sample.items()}


# What the report says

ROW_BY_ROW = "Each row was run alone, so no batch was tested: --batch-size N runs several at once."

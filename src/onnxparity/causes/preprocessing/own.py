"""The sides' folders hold tokenizers, chat templates or processors that make other inputs of the user's own."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity import progress
from onnxparity.causes.explanation import Explanation
from onnxparity.findings import Statement
from onnxparity.inputs.load import files_of
from onnxparity.inputs.pictures import FORMATS, read_picture
from onnxparity.inputs.samples import Samples
from onnxparity.inputs.text.feeds import PAST, fitted
from onnxparity.inputs.text.prompts import EXTRACTORS, VOCABULARIES, Language
from onnxparity.report.statement import Text, statement
from onnxparity.sides.folder import Folder
from onnxparity.tensors.files import natural_order
from onnxparity.tensors.values import Array, Values, is_float, precise

_GREY_LEVELS = 0.3
"""How far apart two image processors' pixels may be, as a root mean square. Pillow and torchvision round a resized
picture differently by up to 0.1 of a grey level. Bilinear against bicubic resampling of a photo gives over 1."""
_OF_THE_FEATURES = 1e-4
"""The same for sound, as a share of the features' size. It is about a thousand rounding steps of float32."""
_AS_UNSTEADY = 2
"""A reader that adds random noise may differ from the other by this many times what it differs from itself."""


@dataclass(frozen=True)
class _Reading:
    """One of the user's inputs, and how a folder turns it into arrays."""

    reader: str
    sample: str
    read: Callable[[Language], Values]
    sides: list[Language]
    rounding: float | None = None
    """How far apart floats may be, if that does not follow from their size."""


def own_preprocessing(samples: Samples) -> Explanation | None:
    """Have each side's own folder read all the user's prompts, sounds or pictures, and explain the first difference.

    Raises `UsageError` if a folder's tokenizer or processor cannot be loaded.
    """
    request, prompts = samples.request, samples.request.prompts
    folders = [folder for folder in samples.language.own_folders if folder]
    if request.preprocess or (prompts and prompts.tokenizer):
        return None
    files = VOCABULARIES if prompts and prompts.texts else EXTRACTORS
    if folders[0].path.samefile(folders[1].path) or not all(folder.holds(files) for folder in folders):
        return None
    for reading in _readings(samples, folders):
        progress.check_deadline()
        if shown := _difference(reading):
            option = "--tokenizer" if prompts else "--preprocess"
            advice = copy_the_reader(reading.reader, folders[0].path, folders[1].path, option)
            return Explanation("preprocessing", shown, advice, headline=folders_read_differently(reading.reader))
    return None


def _readings(samples: Samples, folders: list[Folder]) -> Iterator[_Reading]:
    inputs, prompts = samples.request.inputs, samples.request.prompts
    sides = [samples.language.of_folder(folder) for folder in folders]
    if not prompts:
        yield from _of_pictures(inputs, sides)
        return
    # Only what a model takes counts, and a mask of ones or token types of zeros are as good as none.
    wanted = {name: spec for name, spec in samples.pair.wanted.items() if not name.startswith(PAST)}

    def from_sound(path: Path, side: Language) -> Values:
        return fitted(side.from_sound(path, wanted, []), wanted)

    def from_text(text: str, second: str | None, side: Language) -> Values:
        return fitted(side.from_text(text, second, wanted), wanted)

    for path in prompts.recordings:
        yield _Reading("feature extractor", str(path), partial(from_sound, path), sides)
    reader = "tokenizer or chat template" if prompts.is_chat else "tokenizer"
    for tokenizers in _tokenizers(samples.language, folders) if prompts.texts else ():
        for place in range(len(prompts.texts)):
            yield _Reading(reader, f"prompt {place + 1}", partial(from_text, *prompts.at(place)), tokenizers)


def _tokenizers(language: Language, folders: list[Folder]) -> Iterator[list[Language]]:
    """Yield both sides' tokenizers, in each way that an application builds them.

    Most read tokenizer.json alone. `AutoTokenizer` builds parts of it anew, from the settings beside it.
    """
    ours, theirs = (folder.tokenizer_settings for folder in folders)
    have_other_settings = ours != theirs and "tokenizer_class" in ours and "tokenizer_class" in theirs
    for by_class in (False, True) if have_other_settings else (False,):
        sides = [language.of_folder(folder, by_class=by_class) for folder in folders]
        first, second = (side.tokenizer() for side in sides)
        # A side that holds no chat template is not at fault, and still has a vocabulary of its own.
        first.chat_template = first.chat_template or second.chat_template
        second.chat_template = second.chat_template or first.chat_template
        yield sides


def _of_pictures(inputs: object, sides: list[Language]) -> Iterator[_Reading]:
    if not (paths := _pictures_in(inputs)):
        return
    from PIL import Image

    def pixels(picture: Any, side: Language) -> Values:
        return side.pixels(picture)

    white, black = (sides[0].pixels(Image.new("RGB", (64, 64), colour)) for colour in ("white", "black"))
    grey_level = max(float(np.abs(white[name] - black[name]).max()) for name in white) / 255
    for path in paths:
        read = partial(pixels, read_picture(path))
        yield _Reading("image processor", str(path), read, sides, _GREY_LEVELS * grey_level)


def _pictures_in(inputs: object) -> list[Path]:
    """List the pictures that are samples. Those in hidden files and folders are not."""
    if not isinstance(inputs, str | os.PathLike):
        return []

    def is_hidden(path: Path) -> bool:
        return any(part.startswith((".", "__")) for part in path.relative_to(inputs).parts)

    pictures = [path for path in files_of(inputs) if path.suffix.lower() in FORMATS and not is_hidden(path)]
    return sorted(filter(Path.is_file, pictures), key=lambda path: natural_order(str(path)))


def _difference(reading: _Reading) -> Statement | None:
    ours, theirs = map(reading.read, reading.sides)
    for name in ours | theirs:
        if how := _how_apart(reading, name, ours.get(name), theirs.get(name)):
            return read_differently(reading.reader, reading.sample, name, how)
    return None


def _how_apart(reading: _Reading, name: str, ours: Array | None, theirs: Array | None) -> Statement | None:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return made_in_other_shapes(getattr(ours, "shape", None), getattr(theirs, "shape", None))
    if np.array_equal(ours, theirs, equal_nan=True):
        return None
    if not is_float(ours.dtype):
        position = int(np.flatnonzero(ours != theirs)[0])
        return made_with_other_numbers(position, int(ours.flat[position]), int(theirs.flat[position]))
    error = _size(precise(ours) - theirs)
    allowed = reading.rounding or _OF_THE_FEATURES * _size(precise(ours))
    if error > allowed:
        again = reading.read(reading.sides[0])[name]
        allowed = max(allowed, _AS_UNSTEADY * _size(precise(ours) - again))
    return None if error <= allowed else made_with_other_values(error, allowed)


def _size(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(array))))


# What the report says


@statement
def read_differently(reader: str, sample: str, name: str, how: Text) -> str:
    return f'Each side\'s own {reader} makes another "{name}" of {sample}. {how}'


@statement
def made_in_other_shapes(ours: Sequence[int] | None, theirs: Sequence[int] | None) -> str:
    reference, candidate = ("is missing" if shape is None else f"has the shape {shape}" for shape in (ours, theirs))
    return f"The reference's {reference}, and the candidate's {candidate}."


@statement
def made_with_other_numbers(position: int, ours: int, theirs: int) -> str:
    return f"At position {position}, the reference's has {ours} and the candidate's {theirs}."


@statement
def made_with_other_values(error: float, allowed: float) -> str:
    return f"They are {error:.2g} apart (root mean square), where rounding explains {allowed:.2g}."


def folders_read_differently(reader: str) -> str:
    return f"each side's own {reader} gives its model another input"


def copy_the_reader(reader: str, source: object, target: object, option: str) -> str:
    return f"copy the {reader}'s files from {source} to {target}; or name one for both sides with {option}"

"""Prompts and WAV files as samples, through a folder's own tokenizer or feature extractor."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.inputs.text.feeds import FEATURES, MASK, SOURCE_MASK, SOURCE_TOKENS, TOKENS
from onnxparity.limits import MAX_SPEECH_BYTES
from onnxparity.once import forget, once
from onnxparity.options import Options, several
from onnxparity.sides.folder import Folder, located
from onnxparity.sides.side import Side
from onnxparity.tensors.files import READERS, check_readable, natural_order, read_text
from onnxparity.tensors.values import Array, Spec, Values
from onnxparity.wording import excerpt, listing, one_line

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)
EXTRACTORS = ("preprocessor_config.json", "processor_config.json")
_ENGLISH_WHISPER = 51864
"""The size of its vocabulary. That of a Whisper for many languages is larger."""


@dataclass(frozen=True)
class Prompts:
    """What the user wants a language or speech model to be given."""

    texts: Sequence[str] = ()
    recordings: Sequence[Path] = ()
    is_chat: bool = False
    tokenizer: str | None = None

    @classmethod
    def of(cls, inputs: object, options: Options) -> "Prompts | None":
        """Read the options, and `inputs` if that names a file of prompts or WAV files."""
        texts, path = several(options.prompt), Path(inputs) if isinstance(inputs, str | os.PathLike) else None
        if texts and inputs is not None:
            raise UsageError("give either --prompt or --inputs; a .txt file for --inputs has one prompt on each line")
        if path and path.suffix.lower() == ".txt":
            texts = _lines_of(path)
        recordings = _sound_files(path) if path and not options.preprocess else []
        if options.chat and not texts:
            raise UsageError("--chat is for prompts: pass --prompt, or a .txt file with --inputs")
        if options.tokenizer and not (texts or recordings):
            raise UsageError("--tokenizer is for prompts and WAV files: pass --prompt or --inputs")
        tokenizer = os.fspath(options.tokenizer) if options.tokenizer else None
        return cls(texts, recordings, options.chat, tokenizer) if texts or recordings else None


def _sound_files(path: Path) -> list[Path]:
    """List the WAV files that a path names, at any depth. Beside arrays, they are only what those were made from."""
    names = [file.relative_to(path) for file in path.rglob("*")] if path.is_dir() else [Path()]
    files = [path / name for name in names if not any(part.startswith((".", "__")) for part in name.parts)]
    # JSON and tables beside sounds are their transcripts.
    has_arrays = any(file.suffix.lower() in {*READERS, ".pb"} - {".json"} for file in files)
    sounds = [] if has_arrays else [file for file in files if file.suffix.lower() == ".wav"]
    return sorted(sounds, key=lambda file: natural_order(str(file)))


def _lines_of(path: Path) -> list[str]:
    lines = [line for line in read_text(path).split("\n") if line.strip()]
    if not lines:
        raise UsageError(f"{path} holds no prompt")
    return lines


class Language:
    """What the sides' folders tell about tokens, and their tokenizer and feature extractor."""

    def __init__(self, sides: Sequence[Side], prompts: Prompts | None, *, trust: bool = False) -> None:
        self._prompts, self._trust = prompts or Prompts(), trust
        named = self._prompts.tokenizer
        self._named = Folder.read(located(named, with_weights=False)) if named else None
        self._is_by_class = False
        self.own_folders = [side.folder or (_around(side) if prompts else None) for side in sides]
        """Each side's: the one that it is, or the one that its ONNX file lies in."""
        self._folders = list(filter(None, [*(side.folder for side in sides), self._named, *self.own_folders]))
        self.context_length = min(filter(None, (folder.context_length for folder in self._folders)), default=None)
        self.end_tokens = [token for folder in self._folders for token in folder.end_tokens]

    def of_folder(self, folder: Folder, *, by_class: bool = False) -> "Language":
        """Read with this folder's own files. `by_class` builds the tokenizer as `AutoTokenizer` does."""
        other = copy.copy(self)
        forget(other)
        other._named, other._folders, other._is_by_class = folder, [folder, *self._folders], by_class
        return other

    def setting(self, key: str) -> Any:
        return next((each.settings[key] for each in self._folders if each.settings.get(key) is not None), None)

    def samples(self, wanted: Mapping[str, Spec], notes: list[str]) -> Iterator[tuple[str, Values]]:
        """Yield each prompt's tokens or each recording's features, with its name."""
        features = wanted.keys() & FEATURES
        if self._prompts.texts and (features or TOKENS not in wanted):
            raise UsageError(f'a prompt is for a model that takes text as "{TOKENS}", and this one does not')
        if self._prompts.recordings and not features:
            raise UsageError('a WAV file is for a model that takes "input_features" or "input_values"')
        for text in self._prompts.texts:
            sample = self.from_text(text, wanted)
            self._check_length(text, sample[SOURCE_TOKENS if SOURCE_TOKENS in wanted else TOKENS].size)
            yield text, sample
        for path in self._prompts.recordings:
            yield str(path), self.from_sound(path, wanted, notes)

    def from_text(self, text: str, wanted: Mapping[str, Spec]) -> Values:
        tokens = self._tokens(text)
        return {SOURCE_TOKENS: tokens[TOKENS], **self.start()} if SOURCE_TOKENS in wanted else tokens

    def from_sound(self, path: Path, wanted: Mapping[str, Spec], notes: list[str]) -> Values:
        features = self._features(path, notes)
        if TOKENS not in wanted:
            return features
        return {SOURCE_MASK if name == MASK else name: each for name, each in features.items()} | self.start()

    def with_task_prefix(self, sample: Values, scores_after: Callable[[Values], Array | None]) -> Values:
        """Have Whisper transcribe, as its own pipeline does: in the language that it hears, and without timestamps."""
        if not self._is_whisper or TOKENS not in sample:
            return sample
        words = ("startoftranscript", "translate", "transcribe", "notimestamps")
        start, translate, transcribe, untimed = map(self.tokenizer().get_vocab().get, (f"<|{w}|>" for w in words))
        if None in (start, translate, transcribe, untimed):
            return sample
        prefix, first = [start, untimed], sample | {TOKENS: np.array([[start]], np.int64)}
        is_multilingual = self.setting("is_multilingual") or self.setting("vocab_size") > _ENGLISH_WHISPER
        if is_multilingual and (scores := scores_after(first)) is not None:  # the languages follow the start token
            prefix[1:1] = [start + 1 + int(scores[0, -1, start + 1 : translate].argmax()), transcribe]
        return sample | {TOKENS: np.array([prefix], np.int64)}

    @property
    def _is_whisper(self) -> bool:
        return "whisper" in (self.setting("model_type"), self.setting("type"))

    @property
    def takes_pictures(self) -> bool:
        return any((folder.path / EXTRACTORS[0]).is_file() for folder in self._folders)

    def pixels(self, picture: object) -> Values:
        """Prepare a picture by the folder's own image processor."""
        prepared = self._image_processor()(picture, return_tensors="np")["pixel_values"]
        return {"pixel_values": np.asarray(prepared, np.float32)}

    def start(self) -> Values:
        """The token that a decoder behind an encoder starts from."""
        if (token := self.setting("decoder_start_token_id")) is None and self._is_whisper:
            token = self.setting("bos_token_id")  # all that onnxruntime-genai's folder tells
        if token is None:
            raise UsageError("no config.json gives the decoder_start_token_id")
        return {TOKENS: np.array([[token]], np.int64)}

    def text_of(self, tokens: Sequence[int]) -> str:
        """Decode tokens. Those of a generated prompt are shown as numbers, so that no tokenizer is needed."""
        if not (self._prompts.texts or self._prompts.recordings):
            return " ".join(map(str, tokens))
        return self.tokenizer().decode(tokens, skip_special_tokens=len(tokens) > 1, clean_up_tokenization_spaces=False)

    def _tokens(self, text: str) -> Values:
        tokenizer, prompt = self.tokenizer(), text
        if self._prompts.is_chat:
            if not tokenizer.chat_template:
                raise UsageError(f"the tokenizer in {tokenizer.name_or_path} has no chat template: leave out --chat")
            turn = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        try:
            encoded = tokenizer(prompt, add_special_tokens=not self._prompts.is_chat, verbose=False)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise UsageError(f"the prompt {excerpt(text)} cannot be tokenized: {one_line(error)}") from error
        return {name: np.array([each], np.int64) for name, each in encoded.items()}

    def _check_length(self, text: str, length: int) -> None:
        if not 0 < length <= (most := self.context_length or math.inf):
            limit = f", and the model's context length is {most:,}" if length else ""
            raise UsageError(f"the prompt {excerpt(text)} has {length:,} tokens{limit}")

    def _features(self, path: Path, notes: list[str]) -> Values:
        extractor = self._extractor()
        waveform = _waveform(path, extractor.sampling_rate)
        if len(waveform) > getattr(extractor, "n_samples", math.inf):
            notes.append(only_the_start(path, extractor.n_samples / extractor.sampling_rate))
        return dict(extractor(waveform, sampling_rate=extractor.sampling_rate, return_tensors="np"))

    @once
    def tokenizer(self) -> Any:
        path = self._holding("tokenizer", VOCABULARIES)
        # The class that reads tokenizer.json loads seconds sooner, as it does not import PyTorch.
        is_by_file = (path / VOCABULARIES[0]).exists() and not self._is_by_class
        return self._loaded("PreTrainedTokenizerFast" if is_by_file else "AutoTokenizer", path)

    @once
    def _extractor(self) -> Any:
        return self._loaded("AutoFeatureExtractor", self._holding("feature extractor", EXTRACTORS))

    @once
    def _image_processor(self) -> Any:
        return self._loaded("AutoImageProcessor", self._holding("image processor", EXTRACTORS))

    def _holding(self, kind: str, files: Sequence[str]) -> Path:
        """Find the folder with one of these files. Without any, Transformers would make up an empty tokenizer."""
        folders = [self._named] if self._named else self._folders
        for folder in (folder for folder in folders if folder.holds(files)):
            return folder.path
        paths = list(dict.fromkeys(folder.path for folder in folders))
        lacking = f"no {files[0]} in {listing(paths, last='or')}" if paths else "no side is a model's folder"
        raise UsageError(f"there is no {kind}: {lacking}. Name a folder or hf:ORG/NAME with --tokenizer")

    def _loaded(self, loader: str, path: Path) -> Any:
        try:
            import transformers
        except ImportError as error:
            raise UsageError(f'{path} needs transformers: pip install "onnxparity[language]"') from error
        try:
            return getattr(transformers, loader).from_pretrained(path, trust_remote_code=self._trust)
        except Exception as error:
            raise UsageError(f"{loader} cannot load {path}: {one_line(error)}") from error


def _around(side: Side) -> Folder | None:
    return Folder.around(side.files[0]) if side.onnx else None


def _waveform(path: Path, rate: int) -> Any:
    """Read a sound file as one channel at this rate."""
    from scipy.signal import resample_poly

    try:
        import soundfile
    except ImportError as error:
        raise UsageError(f'{path} needs soundfile: pip install "onnxparity[language]"') from error
    check_readable(path)
    if path.stat().st_size > MAX_SPEECH_BYTES:
        raise UsageError(f"{path} is over {MAX_SPEECH_BYTES >> 20} MiB: pass a part of it")
    try:
        with path.open("rb") as file:
            channels, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise UsageError(f"{path} cannot be read as audio: {error.error_string}") from error
    if not len(channels):
        raise UsageError(f"{path} holds no sound")
    return resample_poly(channels.mean(axis=1), rate, own_rate)


# What the report says


def only_the_start(path: Path, seconds: float) -> str:
    return f"The model hears only the first {seconds:g} s of {path}."

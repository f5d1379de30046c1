"""Prompts and WAV files as samples, through a folder's own tokenizer or feature extractor."""

import copy
import math
import os
import re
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
from onnxparity.wording import count, excerpt, listing, one_line

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)
EXTRACTORS = ("preprocessor_config.json", "processor_config.json")
_HEADING = re.compile(
    r"(query|question|document|doc|passage|context|answer|premise|hypothesis|sentence|text)[ _]?(\d|a|b|pair)?", re.I
)
_ENGLISH_WHISPER = 51864
"""The size of its vocabulary. That of a Whisper for many languages is larger."""


@dataclass(frozen=True)
class Prompts:
    """What the user wants a language or speech model to be given."""

    texts: Sequence[str] = ()
    recordings: Sequence[Path] = ()
    is_chat: bool = False
    tokenizer: str | None = None
    second_texts: Sequence[str] = ()
    """For pairs, the second text of each."""
    batch_size: int = 1
    max_length: int | None = None
    is_by_query: bool = False
    """Whether all the pairs with one first text make a batch."""

    @classmethod
    def of(cls, inputs: object, options: Options, *, takes_text: bool = False) -> "Prompts | None":
        """Read the options, and `inputs` if that names texts or WAV files. `takes_text` tells pairs from a table."""
        texts, path = several(options.prompt), Path(inputs) if isinstance(inputs, str | os.PathLike) else None
        if texts and inputs is not None:
            raise UsageError("give either --prompt or --inputs; a .txt file for --inputs has one prompt on each line")
        second_texts: list[str] = []
        if path and path.suffix.lower() == ".txt":
            texts = _lines_of(path)
        elif path and path.suffix.lower() == ".tsv" and (takes_text or options.tokenizer):
            texts, second_texts = _pairs_in(path)
        recordings = _sound_files(path) if path and not options.preprocess else []
        if (options.chat or options.max_length) and not texts:
            raise UsageError("--chat and --max-length are for prompts: pass --prompt, or a .txt file with --inputs")
        if options.tokenizer and not (texts or recordings):
            raise UsageError("--tokenizer is for prompts and WAV files: pass --prompt or --inputs")
        is_by_query = options.task == "rerank" and bool(texts)
        if is_by_query and (options.batch_size or not second_texts):
            raise UsageError("--task rerank takes a .tsv of queries and documents, and makes one batch of each query")
        if not (texts or recordings):
            return None
        tokenizer = os.fspath(options.tokenizer) if options.tokenizer else None
        return cls(
            texts,
            recordings,
            options.chat,
            tokenizer,
            second_texts,
            options.batch_size or 1,
            options.max_length,
            is_by_query,
        )

    def at(self, place: int) -> tuple[str, str | None]:
        return self.texts[place], self.second_texts[place] if self.second_texts else None

    def batches(self) -> Iterator[tuple[str, list[int]]]:
        """Yield each sample's name, and the places of its texts."""
        places = range(len(self.texts))
        if self.is_by_query:
            queries: dict[str, list[int]] = {}
            for place in places:
                queries.setdefault(self.texts[place], []).append(place)
            yield from ((f"query {number}", batch) for number, batch in enumerate(queries.values(), 1))
            return
        for batch in (list(places[start : start + self.batch_size]) for start in places[:: self.batch_size]):
            alone = f"pair {batch[0] + 1}" if self.second_texts else self.texts[batch[0]]
            yield f"texts {batch[0] + 1} to {batch[-1] + 1}" if batch[1:] else alone, batch


def _pairs_in(path: Path) -> tuple[list[str], list[str]]:
    """Read two texts from each line. A spreadsheet puts a cell with a quote in it into quotes."""
    rows = [[_unquoted(cell.strip()) for cell in line.rstrip().split("\t")] for line in _lines_of(path) if line.strip()]
    if odd := next((row for row in rows if len(row) != 2 or not all(row)), None):
        told = excerpt(" ".join(odd))
        raise UsageError(f"each line of {path} should hold two texts with a tab between them, unlike {told}")
    is_headed = all(_HEADING.fullmatch(cell) for cell in rows[0])
    if not rows[is_headed:]:
        raise UsageError(f"{path} holds no pair")
    return [first for first, _ in rows[is_headed:]], [second for _, second in rows[is_headed:]]


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell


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
        truncated = 0
        for name, places in self._prompts.batches():
            sample, cut_to = self._batch(places, wanted)
            if cut_to:
                notes[:] = [each for each in notes if each != texts_cut(truncated, cut_to[0])]
                notes.append(texts_cut(truncated := truncated + len(cut_to), cut_to[0]))
            yield name, sample
        for path in self._prompts.recordings:
            yield str(path), self.from_sound(path, wanted, notes)

    def _batch(self, places: list[int], wanted: Mapping[str, Spec]) -> tuple[Values, list[int]]:
        """Tokenize some of the texts, padded to one length. Gives the new length of each that was cut, too."""
        prompts, shape = self._prompts, wanted[SOURCE_TOKENS if SOURCE_TOKENS in wanted else TOKENS].shape
        fixed = shape[-1] if shape and isinstance(shape[-1], int) and shape[-1] > 1 and MASK in wanted else None
        # A long prompt is the user's to shorten, but documents that do not fit are usual.
        limits = prompts.max_length, self.context_length if prompts.second_texts else None
        most, rows, cut_to = min(filter(None, limits), default=None), [], []
        for place in places:
            if (row := self._tokens(*prompts.at(place)))[TOKENS].size > (most or math.inf):
                row = self._tokens(*prompts.at(place), most)
                cut_to.append(row[TOKENS].size)
            self._check_length(prompts.texts[place], row[TOKENS].size, fixed)
            rows.append(row)
        length = fixed or max(row[TOKENS].size for row in rows)
        pads = {TOKENS: self.tokenizer().pad_token_id or 0}
        padded = {
            name: np.concatenate(
                [
                    np.pad(row[name], ((0, 0), (0, length - row[name].size)), constant_values=pads.get(name, 0))
                    for row in rows
                ]
            )
            for name in rows[0]
        }
        return self._for_its_encoder(padded, wanted), cut_to

    def from_text(self, text: str, second: str | None, wanted: Mapping[str, Spec]) -> Values:
        return self._for_its_encoder(self._tokens(text, second), wanted)

    def _for_its_encoder(self, tokens: Values, wanted: Mapping[str, Spec]) -> Values:
        return {SOURCE_TOKENS: tokens[TOKENS], **self.start()} if SOURCE_TOKENS in wanted else tokens

    @property
    def hears(self) -> bool:
        return bool(self._prompts.recordings)

    @property
    def reads_ctc(self) -> bool:
        is_ctc = any(name.endswith("ForCTC") for name in self.setting("architectures") or ())
        return is_ctc and any(folder.holds(VOCABULARIES) for folder in self._folders)

    def transcript_of(self, logits: Array) -> str:
        """Read a CTC model's scores. Its tokenizer drops the repeats and the blanks."""
        return str(self.tokenizer().decode(logits[0].argmax(-1).tolist()))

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

    def _tokens(self, text: str, second: str | None = None, most: int | None = None) -> Values:
        tokenizer, prompt = self.tokenizer(), text
        if self._prompts.is_chat:
            if not tokenizer.chat_template:
                raise UsageError(f"the tokenizer in {tokenizer.name_or_path} has no chat template: leave out --chat")
            turn = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        try:
            encoded = tokenizer(
                prompt,
                second,
                add_special_tokens=not self._prompts.is_chat,
                truncation=most is not None,
                max_length=most,
                return_token_type_ids=True if second else None,  # which tell the two texts apart
                verbose=False,
            )
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise UsageError(f"the prompt {excerpt(text)} cannot be tokenized: {one_line(error)}") from error
        return {name: np.array([each], np.int64) for name, each in encoded.items()}

    def _check_length(self, text: str, length: int, fixed: int | None) -> None:
        if fixed and length > fixed:
            raise UsageError(
                f"the prompt {excerpt(text)} has {length:,} tokens, and a side takes only {fixed:,}: "
                "--max-length cuts it"
            )
        if not 0 < length <= (most := self.context_length or math.inf):
            limit = f", and the model's context length is {most:,}: --max-length cuts it" if length else ""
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


def texts_cut(texts: int, length: int) -> str:
    return f"Cut {count(texts, 'text')} to {length:,} tokens. The rest was not compared."


def only_the_start(path: Path, seconds: float) -> str:
    return f"The model hears only the first {seconds:g} s of {path}."

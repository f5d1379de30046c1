"""A model's folder, and what its configuration says about the inputs that the model takes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxparity.errors import UsageError
from onnxparity.wording import one_line

HUB_PREFIX = "hf:"
CONFIG, GENAI_CONFIG = "config.json", "genai_config.json"
_FETCHED = ["*.jinja", "*.json", "*.model", "*.safetensors", "*.txt"]
"""A repository often holds its weights in several formats, of which one is enough."""
_SENTENCE_MODULES = "[0-9]*"
"""The subfolders of a sentence-transformers model, such as 1_Pooling."""
_CHECKPOINTS = ("model*.safetensors", "pytorch_model*.bin", "tf_model*.h5", "flax_model*.msgpack")


@dataclass(frozen=True)
class Folder:
    path: Path
    settings: dict[str, Any]
    """Of all its configuration files together."""

    @classmethod
    def read(cls, path: Path) -> "Folder":
        genai = _json_in(path / GENAI_CONFIG).get("model", {})
        generation = {
            key: value for key, value in _json_in(path / "generation_config.json").items() if value is not None
        }
        settings = _json_in(path / CONFIG) | generation | genai | genai.get("decoder", {})
        if isinstance(window := settings.get("sliding_window"), dict):  # as onnxruntime-genai has it
            settings["sliding_window"] = window.get("window_size")
        return cls(path, settings)

    @classmethod
    def around(cls, file: Path) -> "Folder | None":
        """Find the model's folder that an ONNX file lies in. Many repositories keep those in a subfolder."""
        places = file.absolute().parents[: 1 + (file.absolute().parent.name == "onnx")] if file.is_file() else ()
        return next((cls.read(place) for place in places if is_model_folder(place)), None)

    @property
    def files(self) -> tuple[Path, ...]:
        paths = (*self.path.iterdir(), *self.path.glob(f"{_SENTENCE_MODULES}/*"))
        return tuple(sorted(path for path in paths if path.is_file()))

    def holds(self, names: Iterable[str]) -> bool:
        """Say whether it has a file of one of these names."""
        return any((self.path / name).is_file() for name in names)

    @property
    def tokenizer_settings(self) -> dict[str, Any]:
        return _json_in(self.path / "tokenizer_config.json")

    @property
    def context_length(self) -> int | None:
        """The most tokens that it takes. T5's `n_positions` is no limit, since its positions are relative."""
        keys = ["context_length", "max_target_positions", "max_position_embeddings"]
        if not self.settings.get("is_encoder_decoder"):
            keys.append("n_positions")
        return next((self.settings[key] for key in keys if self.settings.get(key)), None)

    @property
    def end_tokens(self) -> list[int]:
        tokens = self.settings.get("eos_token_id")
        return tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]


def _json_in(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path} should hold a JSON object")
    return settings


def is_model_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in (CONFIG, GENAI_CONFIG))


def onnx_files(path: Path) -> list[Path]:
    """List a folder's ONNX files or, if it has none, those in the subfolder where transformers.js keeps them."""
    return sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))


def holds_checkpoint(path: Path) -> bool:
    return any(any(path.glob(pattern)) for pattern in _CHECKPOINTS)


def located(name: str, *, with_weights: bool = True, with_code: bool = False) -> Path:
    """Give a folder's path. That of `hf:ORG/NAME` is downloaded, or found in the cache."""
    if not name.startswith(HUB_PREFIX):
        return Path(name)
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise UsageError(f'{name} needs huggingface_hub: pip install "onnxparity[language]"') from error
    wanted = [*_FETCHED, "*.py"] if with_code else _FETCHED
    unwanted = ["[!0-9]*/*"] if with_weights else ["*/*", "*.safetensors"]
    try:
        return Path(snapshot_download(name.removeprefix(HUB_PREFIX), allow_patterns=wanted, ignore_patterns=unwanted))
    except Exception as error:  # the hub's client raises its own errors, and those of its HTTP library
        raise UsageError(f"{name} cannot be fetched from Hugging Face: {one_line(error)}") from error

"""A Transformers model that takes and gives flat tensors, under the names that its exports have for them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from onnxparity.errors import UsageError
from onnxparity.formats.function import cache_of
from onnxparity.formats.pytorch.probe import ModuleProbe
from onnxparity.formats.pytorch.sentences import SentenceHead
from onnxparity.tensors.nesting import children

_OWN, _CROSS = ("decoder.key", "decoder.value"), ("encoder.key", "encoder.value")
_SOURCES = ("encoder_input_ids", "input_features", "input_values")


class _Encoded(BaseModelOutput):
    attention_mask = None
    """A speech encoder gives the mask of its frames, and its decoder asks for that."""


def load_pretrained(path: str, trust: bool) -> Any:
    """Load the class that the configuration names, in float32, with its attention spelled out in plain operations."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
        name = (config.architectures or ["AutoModel"])[0]
        remote = [auto for auto, own in getattr(config, "auto_map", {}).items() if own.endswith(f".{name}")]
        if not hasattr(transformers, name) and not (remote and trust):
            hint = ", and its own code runs only with --trust" if remote else ""
            raise UsageError(f"Transformers {transformers.__version__} does not know the architecture {name}{hint}")
        options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": trust}
        kind = getattr(transformers, name if hasattr(transformers, name) else remote[0])
        model, loading = kind.from_pretrained(path, use_safetensors=True, output_loading_info=True, **options)
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Transformers cannot load it: {reason}") from error
    if missing := sorted(loading["missing_keys"]):  # which it would fill with random numbers
        raise UsageError(
            f'its weights lack "{missing[0]}"' + (f" and {len(missing) - 1} more" if len(missing) > 1 else "")
        )
    if (Path(path) / "modules.json").is_file():
        with suppress(UsageError, OSError, LookupError, RuntimeError, ValueError):  # it matters only if it is asked for
            model.sentence_head = SentenceHead(Path(path))
    return model.eval()


class PretrainedProbe(ModuleProbe):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # Releases of Transformers differ in what they call it.
        self._cache = next((name for name, _, _, takes in self._signature if takes == "cache"), "past_key_values")

    @property
    def _has_a_plain_cache(self) -> bool:
        """Whether it carries only keys and values. A model with other state is given all its tokens at each step."""
        kinds = getattr(self._module.config.get_text_config(), "layer_types", None) or ()
        return set(kinds) <= {"full_attention", "sliding_attention", "chunked_attention"}

    def describe(self) -> dict[str, Any]:
        main = self._module.main_input_name
        known = {name for name, *_ in self._signature}
        known -= {"logits_to_keep", "past_key_values"}
        known |= {"past_key_values"} if self._module.can_generate() and self._has_a_plain_cache else set()
        usual = [main, "attention_mask"] if main == "input_ids" else [main]
        if self._module.config.is_encoder_decoder:
            known |= {"encoder_attention_mask", "encoder_hidden_states", "encoder_input_ids", "input_ids"}
            usual = [f"encoder_{name}" if main == "input_ids" else name for name in usual] + ["input_ids"]
        return super().describe() | {"known": sorted(known), "usual": usual}

    def _prepared(self, values: list[tuple[list[Any], Any]]) -> Callable[[], Any]:
        given = {path[0]: value for path, value in values}
        past = {name: given.pop(name) for name in list(given) if name.startswith("past_key_values.")}
        past = {name: value for name, value in past.items() if value.numel()}
        if given.pop("embeds_sentences", False):
            return partial(self._sentences, given)
        if self._module.config.is_encoder_decoder:
            return partial(self._encoder_and_decoder, given, _layers(past, _OWN + _CROSS))
        if self._module.can_generate():
            return partial(self._decoder, given, _layers(past, ("key", "value")))
        return partial(self._module, **given)

    def _sentences(self, given: dict[str, Any]) -> Any:
        if not hasattr(self._module, "sentence_head"):
            SentenceHead(Path(self._module.name_or_path))  # which says why
        tokens = self._module(**given)[0]
        mask = given.get("attention_mask", torch.ones(tokens.shape[:2]))
        return {"token_embeddings": tokens, "sentence_embedding": self._module.sentence_head(tokens, mask)}

    def _decoder(self, given: dict[str, Any], past: list[Any]) -> Any:
        if not self._has_a_plain_cache:
            return {"logits": self._module(**given, use_cache=False).logits}
        cache = cache_of(past)
        logits = self._module(**given, **{self._cache: cache}, use_cache=True).logits
        return {"logits": logits, **_present(cache, ("key", "value"))}

    def _encoder_and_decoder(self, given: dict[str, Any], past: list[Any]) -> Any:
        """Run the encoder, the decoder or both, as the inputs allow. `input_ids` are the decoder's, if it runs."""
        encoder, mask = self._module.get_encoder(), given.get("encoder_attention_mask")
        source = next((given[name] for name in _SOURCES if name in given), None)
        if not past and "encoder_hidden_states" not in given and (source is None or "input_ids" not in given):
            return {"last_hidden_state": encoder(**given)[0]}
        if source is not None:
            encoded = encoder(source, attention_mask=mask)
        elif "encoder_hidden_states" in given:
            encoded = _Encoded(last_hidden_state=given["encoder_hidden_states"])
        else:  # the cache has all that the decoder needs of them
            rows, _, length, _ = past[0][2].shape
            encoded = _Encoded(last_hidden_state=torch.zeros(rows, length, self._module.config.hidden_size))
        cache = cache_of(past) if past else transformers.EncoderDecoderCache(cache_of([]), cache_of([]))
        result = self._module(
            encoder_outputs=encoded,
            attention_mask=mask,
            decoder_input_ids=given["input_ids"],
            use_cache=True,
            **{self._cache: cache},
        )
        outputs = {"logits": result.logits, **_present(cache, _OWN if past else _OWN + _CROSS)}
        return outputs if source is None else outputs | {"encoder_hidden_states": encoded[0]}


def _layers(past: dict[str, Any], slots: tuple[str, ...]) -> list[Any]:
    """Group a cache's tensors by layer."""
    count = len(past) // len(slots)
    return [tuple(past[f"past_key_values.{layer}.{slot}"] for slot in slots) for layer in range(count)]


def _present(cache: Any, slots: tuple[str, ...]) -> dict[str, Any]:
    layers = children(cache) or ()
    return {f"present.{layer}.{slot}": tensor for layer, tensors in layers for slot, tensor in zip(slots, tensors)}

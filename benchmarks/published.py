"""The published models that the benchmarks run on, fetched from Hugging Face and exported once."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "onnxparity-benchmarks"
CACHE.mkdir(parents=True, exist_ok=True)


def tokens(vocabulary, batch, length, *names):
    def make(rng):
        mask = np.ones((batch, length), np.int64)
        mask[1:, length * 3 // 4 :] = 0
        inputs = {
            "input_ids": rng.integers(1000, vocabulary, (batch, length)),
            "attention_mask": mask,
            "token_type_ids": np.zeros((batch, length), np.int64),
        }
        return {name: inputs[name] for name in names}

    return make


def signal(name, *shape):
    return lambda rng: {name: rng.standard_normal(shape, np.float32)}


def pretrained(repo, auto="AutoModel", part=None, **options):
    def load():
        import transformers

        module = getattr(transformers, auto).from_pretrained(repo, attn_implementation="eager", **options)
        return getattr(module, part) if part else module

    return load


@dataclass(frozen=True)
class Published:
    name: str
    repo: str
    inputs: Callable
    load: Callable | None = None  # None: the repository holds an ONNX file of its own

    def module(self):
        """The PyTorch module behind a wrapper that takes positional tensors and returns one."""
        import torch

        names = list(self.inputs(np.random.default_rng(0)))

        class Positional(torch.nn.Module):
            def __init__(self, model):
                super().__init__()
                self.model = model

            def forward(self, *tensors):
                return self.model(**dict(zip(names, tensors, strict=True)))[0]

        return Positional(self.load()).eval()

    def path(self):
        path = CACHE / f"{self.name}.onnx"
        if not path.exists():
            partial = path.with_suffix(".partial")
            (self._export if self.load else self._download)(partial)
            partial.rename(path)
        return path

    def _download(self, path):
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(self.repo, "onnx/model.onnx"), path)

    def _export(self, path):
        import torch

        example = self.inputs(np.random.default_rng(0))
        axes = {name: {0: "batch", 1: "length"} if value.ndim == 2 else {0: "batch"} for name, value in example.items()}
        torch.onnx.export(
            self.module(),
            tuple(map(torch.from_numpy, example.values())),
            path,
            dynamo=False,
            opset_version=17,
            input_names=list(example),
            output_names=["output"],
            dynamic_axes=axes,
            # Folding would merge each BatchNormalization before the optimizers under test could.
            do_constant_folding=False,
        )


def exported(name, repo, inputs, **how):
    return Published(name, repo, inputs, pretrained(repo, **how))


MODELS = {
    model.name: model
    for model in (
        Published(
            "minilm",
            "Xenova/all-MiniLM-L6-v2",
            tokens(30522, 2, 128, "input_ids", "attention_mask", "token_type_ids"),
        ),
        exported(
            "resnet50",
            "microsoft/resnet-50",
            signal("pixel_values", 1, 3, 224, 224),
            auto="AutoModelForImageClassification",
        ),
        exported("dinov2", "facebook/dinov2-small", signal("pixel_values", 1, 3, 112, 112)),
        exported(
            "distilgpt2",
            "distilbert/distilgpt2",
            tokens(50257, 2, 32, "input_ids", "attention_mask"),
            use_cache=False,
        ),
        exported("whisper", "openai/whisper-tiny", signal("input_features", 1, 80, 3000), part="encoder"),
        exported("t5", "google-t5/t5-small", tokens(32000, 2, 32, "input_ids", "attention_mask"), part="encoder"),
    )
}

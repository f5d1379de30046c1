"""The published models that the benchmarks run on, their copies and their inputs. Each is made once, and cached."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rewrites import REWRITES, static_int8

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "onnxparity-benchmarks"
CACHE.mkdir(parents=True, exist_ok=True)


def cached(name, write):
    """The path of a file or folder in the cache, which `write` makes the first time."""
    path = CACHE / name
    if not path.exists():
        unfinished = path.with_name(f"partial.{name}")
        write(unfinished)
        unfinished.rename(path)
    return path


def save_samples(samples, folder):
    folder.mkdir(exist_ok=True)
    for index, sample in enumerate(samples):
        np.savez(folder / f"{index:02}.npz", **sample)


def downloaded(repo, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repo, name)


# Float models, with random inputs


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
        return cached(f"{self.name}.onnx", self._export if self.load else self.download)

    def download(self, path, name="model.onnx"):
        shutil.copyfile(downloaded(self.repo, f"onnx/{name}"), path)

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


def twin(published, rewrite):
    """A clean copy, rewritten by one of `REWRITES`."""

    def write(path):
        onnx.save(REWRITES[rewrite](onnx.load(published.path())), path)

    return cached(f"{published.name}.{rewrite}.onnx", write)


# Int8 copies, with sentences and photographs

SENTENCES = [
    "Rain.",
    "The train to the coast leaves at nine and is usually late in the winter months.",
    "A cat sleeps.",
    "Please send the invoice again.",
]
# These ship inside scikit-image. The two lists share no photograph.
CALIBRATION_PHOTOS = ["astronaut.png", "ihc.png", "rocket.jpg", "brick.png", "camera.png"]
COMPARED_PHOTOS = ["chelsea.png", "coffee.png", "motorcycle_left.png", "coins.png", "grass.png"]
CROPS_OF_EACH, SIZE = 8, 224
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
SCALES = {
    "imagenet": lambda pixels: (pixels / 255 - MEAN) / DEVIATION,
    "unit": lambda pixels: pixels / 255,
    "raw": lambda pixels: pixels,
    "signed": lambda pixels: pixels / 127.5 - 1,
    "undivided": lambda pixels: (pixels - MEAN) / DEVIATION,
    "mean only": lambda pixels: pixels / 255 - MEAN,
}


def tokenized(sentences):
    """One padded batch for all-MiniLM-L6-v2."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODELS["minilm"].repo)
    return dict(tokenizer(sentences, padding=True, return_tensors="np"))


def saved_sentences(name, sentences):
    return cached(name, lambda folder: save_samples([tokenized(sentences)], folder))


def crops(photos, scale):
    """Random squares of at least half of each photograph's shorter side."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for photo in photos:
        image = Image.open(files("skimage.data") / photo).convert("RGB")
        for _ in range(CROPS_OF_EACH):
            side = int(min(image.size) * rng.uniform(0.5, 1))
            left, top = (int(rng.integers(length - side + 1)) for length in image.size)
            crop = image.crop((left, top, left + side, top + side)).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
            yield {"image": SCALES[scale](np.asarray(crop, np.float32)).transpose(2, 0, 1)[None]}


def saved_crops(name, photos):
    return cached(name, partial(save_samples, crops(photos, "imagenet")))


def minilm_int8():
    return cached("minilm.int8.onnx", partial(MODELS["minilm"].download, name="model_quantized.onnx"))


def export_resnet18(path):
    import timm
    import torch

    module, example = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.zeros(1, 3, SIZE, SIZE)
    names = {"input_names": ["image"], "output_names": ["logits"]}
    axes = {"image": {0: "batch"}, "logits": {0: "batch"}}
    torch.onnx.export(module, (example,), path, dynamo=False, opset_version=17, dynamic_axes=axes, **names)


def resnet18():
    return cached("resnet18.onnx", export_resnet18)


def resnet18_int8(calibration):
    """A copy that is calibrated on pixels in one of `SCALES`."""

    def quantize(path):
        from onnxruntime.quantization import QuantType

        # Unsigned weights, since signed ones overflow in the kernels for x86 without VNNI.
        types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
        samples = crops(CALIBRATION_PHOTOS, calibration)
        onnx.save(static_int8(onnx.load(resnet18()), samples, per_channel=True, **types), path)

    return cached(f"resnet18.int8-{calibration}.onnx", quantize)


# Language and speech models, by their real exporters

SMOL, T5, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "openai/whisper-tiny"
PIPER, KOKORO = "rhasspy/piper-voices", "onnx-community/Kokoro-82M-v1.0-ONNX"
PROMPT, PHONEMES = "Name three rivers.", "ðə tɹˈeɪn tə ðə kˈoʊst lˈiːvz æt nˈaɪn."  # noqa: RUF001
# Optimum needs an older Transformers, and PyTorch's legacy exporter.
OPTIMUM = ["optimum-onnx==0.1.0", "optimum==2.1.0", "transformers==4.57.6", "tokenizers==0.22.1", "huggingface_hub<1"]
RUN_OPTIMUM = """
import functools, sys, torch
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
from optimum.exporters.onnx import main_export
main_export(sys.argv[1], sys.argv[2], task=sys.argv[3], do_validation=False)
"""


def checkpoint(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(
        name, allow_patterns=["*.json", "*.model", "*.safetensors", "*.txt"], ignore_patterns="*/*"
    )


def installed(name, *requirements):
    if not (folder := CACHE / name).exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *requirements], check=True
        )
    return folder


def genai(precision):
    """SmolLM2 from onnxruntime-genai's builder, in "fp32" or "int4"."""
    if not (folder := CACHE / f"smol-{precision}").joinpath("genai_config.json").exists():
        builder = installed("genai", "onnxruntime-genai==0.18.*") / "onnxruntime_genai/models/builder.py"
        options = ["-i", checkpoint(SMOL), "-o", folder, "-p", precision, "-e", "cpu", "-c", CACHE / "genai-cache"]
        subprocess.run([sys.executable, builder, *options, "--extra_options", "hf_token=false"], check=True)
    return folder


def optimum(name):
    if not (folder := CACHE / name.rpartition("/")[2]).joinpath("decoder_model.onnx").exists():
        task = "automatic-speech-recognition" if name == WHISPER else "text2text-generation"
        environment = os.environ | {"PYTHONPATH": str(installed("optimum", *OPTIMUM))}
        subprocess.run(
            [sys.executable, "-c", RUN_OPTIMUM, checkpoint(name), folder, f"{task}-with-past"],
            check=True,
            env=environment,
        )
    return folder


def piper():
    """A voice, its int8 copy, and the phonemes of one sentence."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    path = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, copy, inputs = downloaded(PIPER, path), CACHE / "piper-int8.onnx", CACHE / "piper.npz"
    if not inputs.exists():
        quantize_dynamic(onnx.load(voice), copy, weight_type=QuantType.QUInt8)
        numbers = json.loads(Path(downloaded(PIPER, f"{path}.json")).read_bytes())["phoneme_id_map"]
        ids = [1, 0, *(each for sound in PHONEMES for each in (numbers[sound][0], 0)), 2]
        np.savez(inputs, input=[ids], input_lengths=[len(ids)], scales=np.float32([0.667, 1, 0.8]))
    return voice, copy, ["--inputs", inputs]


def kokoro():
    """The published files. Its voices are files of their own, so a random style stands in."""
    paths = [downloaded(KOKORO, f"onnx/{name}.onnx") for name in ("model", "model_quantized")]
    ids = [0, 50, 157, 43, 135, 16, 53, 135, 46, 16, 43, 102, 16, 56, 156, 57, 135, 6, 16, 102, 62, 61, 4, 0]
    style = np.float32(np.random.default_rng(0).normal(0, 0.15, (1, 256)))
    np.savez(CACHE / "kokoro.npz", input_ids=[ids], style=style, speed=np.float32([1]))
    return *paths, ["--inputs", CACHE / "kokoro.npz"]


def speech():
    """That sentence, as the voice says it."""
    import onnxruntime
    import soundfile

    if not (path := CACHE / "speech.wav").exists():
        voice, _, (_, inputs) = piper()
        soundfile.write(path, onnxruntime.InferenceSession(voice).run(None, dict(np.load(inputs)))[0].ravel(), 22050)
    return path


def language_pair(name):
    """A model, its export, and the options that give them an input."""
    if name.startswith("smol"):
        return f"hf:{SMOL}", genai("int4" if name == "smol-int4" else "fp32"), ["--prompt", PROMPT]
    if name == "t5":
        return f"hf:{T5}", optimum(T5), ["--prompt", "translate English to German: The train leaves at nine."]
    if name == "whisper":
        return f"hf:{WHISPER}", optimum(WHISPER), ["--inputs", speech()]
    return {"piper": piper, "kokoro": kokoro}[name]()

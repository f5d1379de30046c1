"""Makes the exports that the language benchmarks compare, with the real exporters, and keeps them in a cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import soundfile
from huggingface_hub import hf_hub_download, snapshot_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from published import CACHE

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


def source(name):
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
        options = ["-i", source(SMOL), "-o", folder, "-p", precision, "-e", "cpu", "-c", CACHE / "genai-cache"]
        subprocess.run([sys.executable, builder, *options, "--extra_options", "hf_token=false"], check=True)
    return folder


def optimum(name):
    if not (folder := CACHE / name.rpartition("/")[2]).joinpath("decoder_model.onnx").exists():
        task = "automatic-speech-recognition" if name == WHISPER else "text2text-generation"
        environment = os.environ | {"PYTHONPATH": str(installed("optimum", *OPTIMUM))}
        subprocess.run(
            [sys.executable, "-c", RUN_OPTIMUM, source(name), folder, f"{task}-with-past"], check=True, env=environment
        )
    return folder


def piper():
    """A voice, its int8 copy, and the phonemes of one sentence."""
    path = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, copy, inputs = hf_hub_download(PIPER, path), CACHE / "piper-int8.onnx", CACHE / "piper.npz"
    if not inputs.exists():
        quantize_dynamic(onnx.load(voice), copy, weight_type=QuantType.QUInt8)
        numbers = json.loads(Path(hf_hub_download(PIPER, f"{path}.json")).read_bytes())["phoneme_id_map"]
        ids = [1, 0, *(each for sound in PHONEMES for each in (numbers[sound][0], 0)), 2]
        np.savez(inputs, input=[ids], input_lengths=[len(ids)], scales=np.float32([0.667, 1, 0.8]))
    return voice, copy, ["--inputs", inputs]


def kokoro():
    """The published files. Its voices are files of their own, so a random style stands in."""
    files = [hf_hub_download(KOKORO, f"onnx/{name}.onnx") for name in ("model", "model_quantized")]
    ids = [0, 50, 157, 43, 135, 16, 53, 135, 46, 16, 43, 102, 16, 56, 156, 57, 135, 6, 16, 102, 62, 61, 4, 0]
    style = np.float32(np.random.default_rng(0).normal(0, 0.15, (1, 256)))
    np.savez(CACHE / "kokoro.npz", input_ids=[ids], style=style, speed=np.float32([1]))
    return *files, ["--inputs", CACHE / "kokoro.npz"]


def speech():
    """That sentence, as the voice says it."""
    if not (path := CACHE / "speech.wav").exists():
        voice, _, (_, inputs) = piper()
        soundfile.write(path, onnxruntime.InferenceSession(voice).run(None, dict(np.load(inputs)))[0].ravel(), 22050)
    return path


def pair(name):
    """A model, its export, and the options that give them an input."""
    if name.startswith("smol"):
        return f"hf:{SMOL}", genai("int4" if name == "smol-int4" else "fp32"), ["--prompt", PROMPT]
    if name == "t5":
        return f"hf:{T5}", optimum(T5), ["--prompt", "translate English to German: The train leaves at nine."]
    if name == "whisper":
        return f"hf:{WHISPER}", optimum(WHISPER), ["--inputs", speech()]
    return {"piper": piper, "kokoro": kokoro}[name]()

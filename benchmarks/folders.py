"""Makes the exports that the language benchmarks compare, with the real exporters, and keeps them in a cache."""

import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "onnxparity-benchmarks"
SMOL, T5, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "openai/whisper-tiny"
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

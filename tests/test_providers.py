"""Execution providers and devices. No test has a GPU, so a stand-in takes the session's place where one is needed."""

import os

import onnxruntime
import pytest
from helpers import chain, normal, saved

from onnxparity import UsageError, compare
from onnxparity.runtimes.ort import OnnxRuntime

CUDA, TENSORRT, CPU = (f"{name}ExecutionProvider" for name in ("CUDA", "Tensorrt", "CPU"))
# As onnxruntime-gpu logs it where CUDA is missing.
FAILURE = "\x1b[1;31m2026-01-01 [E:onnxruntime:Default, bridge.cc:1 TryGet] libcublasLt.so.13: cannot open\x1b[m\n"


@pytest.fixture
def calls(monkeypatch):
    made = []

    class Session:
        def __init__(self, path, settings, providers, **_):
            made.append(providers)
            self.providers = [name for name, _ in providers]
            if path == "fails":
                os.write(2, FAILURE.encode())
                self.providers = [CPU]

        def disable_fallback(self):
            pass

        def get_providers(self):
            return self.providers

        def run(self, *_):
            return []

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: made.append("preloaded"), raising=False)
    return made


def test_tensorrt_has_cuda_behind_it_and_a_reproduction_does_the_same(calls):
    options = {"provider": "tensorrt", "provider_option": "trt_fp16_enable:1,device_id:2", "tf32": "0"}
    OnnxRuntime().load("m.onnx", options)
    exec(OnnxRuntime().script(options), {"path": "m.onnx", "feeds": {}})
    providers = [(TENSORRT, {"trt_fp16_enable": "1", "device_id": "2"}), (CUDA, {"use_tf32": "0", "device_id": "2"})]
    assert calls == ["preloaded", providers] * 2


def test_a_provider_that_does_not_start_gives_the_runtimes_reason(calls):
    with pytest.raises(UsageError, match=rf"^{CUDA} did not start: libcublasLt.so.13: cannot open$"):
        OnnxRuntime().load("fails", {"provider": "cuda"})


@pytest.mark.parametrize(
    ("runtime", "told"),
    [
        ("ort:provider=abacus", "no provider 'abacus'"),
        ("ort:provider_option=fast", "KEY:VALUE"),
        ("openvino:device=AUTO:ABACUS", "no device 'ABACUS'"),
    ],
)
def test_what_is_not_there_is_refused(runtime, told):
    path = saved(chain("y = Tanh(x)"), "m.onnx")
    with pytest.raises(UsageError, match=told):
        compare(path, f"{path}@{runtime}")


@pytest.mark.parametrize("device", ["AUTO", "auto:cpu", "HETERO:CPU"])
def test_openvino_may_choose_the_device(device):
    right, wrong = (saved(chain("y = MatMul(x, w)", w=normal(8, 8) + shift), f"{shift}.onnx") for shift in (0, 1e-3))
    assert compare(right, f"{right}@openvino:device={device}").ok
    assert compare(right, f"{wrong}@openvino:device={device}").findings[0].cause == "weights-differ"

"""OpenVINO."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.workers.runtime import Options, Remedy, Runtime, Session

_CHOOSERS = ("AUTO", "HETERO", "MULTI", "BATCH")


class OpenVino(Runtime):
    name = "openvino"
    options: ClassVar[dict[str, tuple[str, ...] | None]] = {
        "device": None,
        "precision": ("f32", "f16", "bf16", "float16"),
        "group_size": None,
    }
    install = 'pip install "onnxparity[openvino]"'

    def __init__(self) -> None:
        self._core: Any = None

    def version(self) -> str:
        import openvino

        return f"openvino {openvino.__version__.split('-')[0]}"

    def load(self, path: str, options: Options) -> Session:
        import openvino

        self._core = self._core or openvino.Core()
        device = options.get("device", "CPU").upper()
        # AUTO, HETERO and the like choose among the devices after their colon, or among all.
        chooser, _, listed = device.partition(":")
        for name in filter(None, listed.split(",") if chooser in _CHOOSERS else ([device] if device != "CPU" else [])):
            known = self._core.available_devices
            if name.lstrip("-").partition("(")[0] not in (*known, *(each.partition(".")[0] for each in known)):
                raise UsageError(f"OpenVINO has no device {name!r}, only {', '.join(known)} and AUTO")
        model = self._core.read_model(path)
        compiled = self._core.compile_model(model, device, _config(options))
        request = compiled.create_infer_request()

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            # It drops inputs that nothing reads, and gives a value every name that its copies had.
            results = request.infer([_fed(port, feeds) for port in model.inputs]).to_tuple()
            return {name: _typed(value, port) for port, value in zip(model.outputs, results) for name in port.names}

        return run

    def script(self, options: Options) -> str:
        config = _config(options)
        return (
            'import os\n\nos.environ["CI"] = "true"  # no usage data\nimport openvino\n\n'
            f"model = openvino.Core().compile_model(path, {options.get('device', 'CPU').upper()!r}, {config!r})\n"
            "outputs = model([feeds[min(port.names & set(feeds))] for port in model.inputs]).to_tuple()"
        )

    def remedies(self, options: Options) -> list[Remedy]:
        remedies = []
        if options.get("precision") in ("f16", "bf16"):
            explanation = f"OpenVINO computes in {options['precision']}, though the file does not ask for it."
            advice = 'compile with {"INFERENCE_PRECISION_HINT": "f32"}'
            remedies.append(Remedy("precision", {"precision": "f32"}, explanation, advice))
        if options.get("group_size") != "0":  # it does so on a CPU with VNNI
            explanation = "Beside quantized weights, OpenVINO rounds activations to 8 bits, though the file does not."
            advice = 'compile with {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}'
            remedies.append(Remedy("precision", {"group_size": "0"}, explanation, advice))
        return remedies


def _config(options: Options) -> dict[str, str]:
    # Left alone, it picks bfloat16 on the CPUs that have it.
    config = {"INFERENCE_PRECISION_HINT": options.get("precision", "f32").replace("float", "f")}
    if "group_size" in options:
        if not options["group_size"].isdecimal():
            raise UsageError(f"group_size={options['group_size']} is not allowed: it takes a whole number")
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = options["group_size"]
    return config


def _fed(port: Any, feeds: dict[str, Any]) -> Any:
    import openvino

    value = feeds[next(name for name in sorted(port.names) if name in feeds)]
    if port.element_type == openvino.Type.bf16:
        return openvino.Tensor(value.view(np.float16).copy(), value.shape, openvino.Type.bf16)
    return value.astype(str) if value.dtype == object else value


def _typed(value: Any, port: Any) -> Any:
    """OpenVINO hands bfloat16 bits out as float16."""
    return value.view([("bfloat16", "u2")]) if port.element_type.get_type_name() == "bf16" else value

"""ONNX Runtime."""

from __future__ import annotations

import ctypes
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnxparity import system
from onnxparity.errors import UsageError
from onnxparity.runtimes.ort_plugins import Plugin, plugin_for
from onnxparity.workers.runtime import Options, Placed, Remedy, Runtime, Session, captured_log
from onnxparity.workers.wire import element_type

_LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}

# The log names a rule-based transformer, but not the rules in it, though each can be disabled by name.
_REWRITE_RULES = """
    CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion ConvMulFusion DivMulFusion
    EliminateDropout EliminateIdentity EliminateSlice ExpandElimination FuseReluClip GemmSumFusion GemmTransposeFusion
    LabelEncoderFusion MatMul_BatchNormalization_Fusion NoopElimination NotWhereFusion Pad_Fusion
    PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination
""".split()  # noqa: SIM905

# The types that `run` cannot pass: ONNX Runtime's name, then numpy's name, ONNX's code and the width in bits.
_NARROW_TYPES = {
    "bfloat16": ("bfloat16", 16, 16),
    "float8e4m3fn": ("float8_e4m3fn", 17, 8),
    "float8e4m3fnuz": ("float8_e4m3fnuz", 18, 8),
    "float8e5m2": ("float8_e5m2", 19, 8),
    "float8e5m2fnuz": ("float8_e5m2fnuz", 20, 8),
    "uint4": ("uint4", 21, 4),
    "int4": ("int4", 22, 4),
    "float4e2m1": ("float4_e2m1fn", 23, 4),
    "float8e8m0": ("float8_e8m0fnu", 24, 8),
    "uint2": ("uint2", 25, 2),
    "int2": ("int2", 26, 2),
}

_CPU = "CPUExecutionProvider"
_LARGE_INPUT = 1 << 23
"""Bytes. A smaller input's inner values seldom take more memory than the runtime itself."""
_TOO_NEW = re.compile(
    r"Unsupported model IR version: \d+, max supported IR version: \d+"
    r"|Opset \d+ is under development|Current official support for domain \S+ is till opset \d+"
)
# Status codes, the path of a temporary file, and the C++ file and signature that an assertion was in.
CLUTTER = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : |Load model from .*? failed:"
    r"|\S*/onnxruntime/core/\S+:\d+ .*?\)(?: const)? (?:\[with .*?\] )?"
)


class OnnxRuntime(Runtime):
    name = "ort"
    options: ClassVar[dict[str, tuple[str, ...] | None]] = {
        "opt": tuple(_LEVELS),
        "provider": None,
        "provider_option": None,
        "provider_library": None,
        "cpu_nodes": None,
        "disable": None,
        "threads": None,
        "library": None,
        "config": None,
        "tf32": ("0", "1"),
    }
    as_written: ClassVar[Options | None] = {"opt": "none"}
    frugal: ClassVar[Options] = {"frugal": "1"}
    for_timing: ClassVar[Options] = {"spinning": "1"}
    exact_integers: ClassVar[Options | None] = {"opt": "all", "exact_integers": "1"}
    follows_links = True
    install = "pip install onnxruntime"

    def version(self) -> str:
        import onnxruntime

        return f"onnxruntime {onnxruntime.__version__}"

    def load(self, path: str, options: Options) -> Session:
        with _plain_errors():
            session, placement = (_session(path, options), {}) if _is_cpu(options) else _on_provider(path, options)

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            with _plain_errors():
                return _run(session, feeds)

        return Placed(run, placement)

    def passes(self, path: str, options: Options) -> list[str]:
        # Only the log tells which transformers a release has. A pass that raises is among those logged so far.
        with captured_log() as log, suppress(Exception):
            _session(path, options, log_level=1)
        return passes_in(log.getvalue())

    def output_shapes(self, path: str, options: Options) -> dict[str, list[int | None]]:
        outputs = _session(path, options).get_outputs()
        return {each.name: [size if isinstance(size, int) else None for size in each.shape] for each in outputs}

    def write_as_onnx(self, path: str, target: str, options: Options) -> None:
        """Write the graph of a .ort file as an ONNX model."""
        with _plain_errors():
            _session(path, {**options, "opt": "none", "save_as": target})

    def advice(self, passes: list[str]) -> str:
        if passes:
            return f"InferenceSession(..., disabled_optimizers={passes!r})"
        return "SessionOptions.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL"

    def script(self, options: Options) -> str:
        lines = [
            'import os\n\nos.environ["ORT_DISABLE_TELEMETRY"] = "1"\nimport onnxruntime\n',
            "settings = onnxruntime.SessionOptions()",
        ]
        if "opt" in options:
            level = _LEVELS[options["opt"]]
            lines.append(f"settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}")
        if "threads" in options:
            lines.append(f"settings.intra_op_num_threads = {int(options['threads'])}")
        for key, value in _entries(options, "config").items():
            lines.append(f"settings.add_session_config_entry({key!r}, {value!r})")
        for library in _items(options, "library"):
            lines.append(f"settings.register_custom_ops_library({str(Path(library).resolve())!r})")
        if plugin := _plugin(options):
            lines += plugin.script(_providers(options)[0][1])
            providers = "None"
        else:
            if not _is_cpu(options):
                lines.append('getattr(onnxruntime, "preload_dlls", lambda: None)()')
            lines.append("available = {name.lower(): name for name in onnxruntime.get_available_providers()}")
            providers = f"[{', '.join(f'(available[{name!r}], {tuning!r})' for name, tuning in _providers(options))}]"
        disabled = f", disabled_optimizers={_items(options, 'disable')!r}" if "disable" in options else ""
        lines.append(f"session = onnxruntime.InferenceSession(path, settings, {providers}{disabled})")
        lines.append("outputs = session.run(None, feeds)")
        return "\n".join(lines)

    def off_the_device(self, options: Options, nodes: list[str]) -> Remedy | None:
        if _provider_name(options) != "webgpu":
            return None
        names = [*_items(options, "cpu_nodes"), *nodes]
        advice = f"give the WebGPU provider the option {json.dumps({'forceCpuNodeNames': chr(10).join(names)})}"
        return Remedy("runtime-kernel", {"cpu_nodes": ",".join(names)}, "", advice)

    def remedies(self, options: Options) -> list[Remedy]:
        # TensorRT leaves some nodes to CUDA. Its own TF32 has no option, only NVIDIA_TF32_OVERRIDE=0.
        if _provider_name(options) not in ("cuda", "tensorrt") or options.get("tf32") == "0":
            return []
        explanation = "CUDA multiplies float32 matrices in TF32, which keeps 10 bits of the 23."
        return [Remedy("precision", {"tf32": "0"}, explanation, 'give the CUDA provider the option {"use_tf32": "0"}')]


def passes_in(log: str) -> list[str]:
    """List the passes that can be disabled: the transformers that a session's log names, and the rewrite rules."""
    return list(dict.fromkeys([*re.findall(r"GraphTransformer (\S+) modified", log), *_REWRITE_RULES]))


def placement_in(log: str) -> dict[str, int]:
    """Count each provider's nodes in a session's verbose log. All that a provider compiles into one count as one."""
    return {name: int(nodes) for name, nodes in re.findall(r"placed on \[(\w+)\]\. Number of nodes: (\d+)", log)}


def _items(options: Options, key: str) -> list[str]:
    return list(filter(None, options.get(key, "").split(",")))


def _entries(options: Options, key: str) -> dict[str, str]:
    if bare := [entry for entry in _items(options, key) if ":" not in entry]:
        raise UsageError(f"{key}={bare[0]} should be KEY:VALUE")
    return dict(entry.split(":", 1) for entry in _items(options, key))


def _providers(options: Options) -> list[tuple[str, dict[str, str]]]:
    """List the providers by their full names in lower case, each with its options."""
    wanted = _provider_name(options)
    # TensorRT takes only part of a graph. Without CUDA behind it, the rest would run on the CPU.
    names = [wanted, "cuda"] if wanted == "tensorrt" else [wanted]
    tunings: dict[str, dict[str, str]] = {name: {} for name in names}
    tunings[wanted] = _entries(options, "provider_option")
    if "cpu_nodes" in options:
        if wanted != "webgpu":
            raise UsageError("cpu_nodes= is for provider=webgpu")
        tunings[wanted]["forceCpuNodeNames"] = "\n".join(_items(options, "cpu_nodes"))
    if "tf32" in options and "cuda" in tunings:
        tunings["cuda"]["use_tf32"] = options["tf32"]
    if "device_id" in tunings[wanted] and "cuda" in tunings:
        tunings["cuda"]["device_id"] = tunings[wanted]["device_id"]
    return [(f"{name}executionprovider", tuning) for name, tuning in tunings.items()]


def _provider_name(options: Options) -> str:
    default = "plugin" if "provider_library" in options else "cpu"
    return options.get("provider", default).lower().replace("executionprovider", "")


def _is_cpu(options: Options) -> bool:
    return _provider_name(options) == "cpu" and "provider_library" not in options


def _plugin(options: Options) -> Plugin | None:
    return None if _is_cpu(options) else plugin_for(_provider_name(options), options.get("provider_library"))


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (UsageError, ImportError):
        raise
    except Exception as error:
        raise RuntimeError(CLUTTER.sub("", str(error))) from error


def _on_provider(path: str, options: Options) -> tuple[Any, dict[str, int]]:
    """Open a session, and count each provider's nodes. Refuse one that did not start: ONNX Runtime only logs why."""
    import onnxruntime

    wanted = None if _plugin(options) else _provider(_providers(options)[0][0])
    tells_placement, failure = hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"), None
    with captured_log() as log:
        if wanted and wanted.startswith(("CUDA", "Tensorrt")) and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
        try:
            session = _session(path, options, log_level=2 if tells_placement else 0)
        except RuntimeError as error:  # a model's faults raise ONNX Runtime's own types, and a provider's this
            failure = str(error)
    if failure or (first := session.get_providers()[0]) == _CPU or first != (wanted or first):
        reasons = (
            [failure] if failure else re.findall(r"\[[EW]:onnxruntime[^\]]*\] (.*?)(?:\x1b.*)?$", log.getvalue(), re.M)
        )
        reason = " ".join(CLUTTER.sub("", " ".join(reasons)).split()) or "ONNX Runtime gives no reason"
        raise UsageError(f"{wanted or _provider_name(options)} did not start: {reason}")
    if not tells_placement:
        return session, {first: 0, **placement_in(log.getvalue())}
    parts = session.get_provider_graph_assignment_info()
    nodes = (part.ep_name for part in parts for node in part.get_nodes() if not node.op_type.startswith("Memcpy"))
    return session, {first: 0, **Counter(nodes)}


def _session(path: str, options: Options, log_level: int = 4) -> Any:
    import onnxruntime

    settings = _settings(options)
    settings.log_severity_level = log_level
    if not _is_cpu(options):
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if plugin := _plugin(options):
        plugin.add_to(settings, _providers(options)[0][1])
    providers = None if plugin else [(_provider(name), tuning) for name, tuning in _providers(options)]
    try:
        session = onnxruntime.InferenceSession(
            path,
            settings,
            providers=providers,
            disabled_optimizers=set(_items(options, "disable")),
            enable_fallback=0,
        )
    except Exception as error:
        if reasons := _TOO_NEW.findall(str(error)):
            raise UsageError(
                f"it is too new for onnxruntime {onnxruntime.__version__} ({'; '.join(reasons)}). "
                "Upgrade onnxruntime, export at a lower opset, or run it on @reference"
            ) from error
        raise
    session.disable_fallback()
    return session


def _settings(options: Options) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, _LEVELS[options.get("opt", "all")])
    if not options.get("threads", "0").isdecimal():
        raise UsageError(f"threads={options['threads']} is not a whole number")
    settings.intra_op_num_threads = int(options.get("threads", 0))
    # The sides take turns, and an idle session that spins takes the cores from the other.
    if "spinning" in options:
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # at the end of each run
    else:
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if "frugal" in options:
        settings.add_session_config_entry("session.disable_prepacking", "1")
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = False
        system.keep_no_heap()
    if "save_as" in options:
        settings.optimized_model_filepath = options["save_as"]
        settings.add_session_config_entry("session.save_model_format", "ONNX")
    if "exact_integers" in options:
        settings.add_session_config_entry("session.x64quantprecision", "1")
    for key, value in _entries(options, "config").items():
        settings.add_session_config_entry(key, value)
    for library in _items(options, "library"):
        try:
            settings.register_custom_ops_library(str(Path(library).resolve()))
        except Exception as error:
            raise UsageError(f"cannot load the operator library {library}: {error}") from error
    return settings


def _provider(wanted: str) -> str:
    import onnxruntime

    available: list[str] = onnxruntime.get_available_providers()
    for name in available:
        if name.lower() == wanted:
            return name
    raise UsageError(
        f"this onnxruntime has no provider {wanted[: -len('executionprovider')]!r}, only {', '.join(available)}. "
        "For a plugin, install its wheel, such as onnxruntime-ep-webgpu or onnxruntime-qnn, or give provider_library="
    )


def _narrow(declared: str) -> tuple[str, int, int] | None:
    return _NARROW_TYPES.get(declared[len("tensor(") : -1])


def _run(session: Any, feeds: dict[str, Any]) -> dict[str, Any]:
    import onnxruntime

    fed = [*session.get_inputs(), *(entry for entry in session.get_overridable_initializers() if entry.name in feeds)]
    inputs = {entry.name: _narrow(entry.type) for entry in fed}
    outputs = {entry.name: _narrow(entry.type) for entry in session.get_outputs()}
    # An OrtValue only points at its array, so the packed arrays must live until the run is over.
    packed = {name: _pack(feeds[name], narrow[2]) for name, narrow in inputs.items() if narrow}
    feeds = {name: value for name, value in feeds.items() if value is not None}
    for name, array in packed.items():
        feeds[name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, inputs[name][1])  # type: ignore[index]

    ordinary = [name for name, narrow in outputs.items() if not narrow]
    results = dict(zip(ordinary, session.run(ordinary, feeds, _run_options(session, feeds)) if ordinary else ()))
    if special := {name: narrow for name, narrow in outputs.items() if narrow}:
        wrapped = {name: value if name in packed else _ort_value(value) for name, value in feeds.items()}
        for (name, narrow), value in zip(special.items(), session.run_with_ort_values(list(special), wrapped)):
            results[name] = _unpack(value, narrow[0], narrow[2])
    return {name: results[name] for name in outputs}


def _run_options(session: Any, feeds: dict[str, Any]) -> Any:
    """After a large input, have the session give back the memory that it would keep for the next."""
    import onnxruntime

    is_large = any(getattr(value, "nbytes", 0) > _LARGE_INPUT for value in feeds.values())
    if not (is_large and session.get_session_options().enable_cpu_mem_arena):
        return None
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def _ort_value(array: Any) -> Any:
    """Wrap an array. Python cannot make an OrtValue of strings, so a model that holds them is run to get one."""
    import onnxruntime

    if array.dtype.kind not in "OUS":
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    texts = [_field(6, each if isinstance(each, bytes) else str(each).encode()) for each in array.flat]
    dims = b"".join(map(_varint, array.shape))
    # The numbers are those of onnx.proto, as a worker's environment need not have onnx.
    tensor = _field(1, dims) + b"\x10\x08" + b"".join(texts) + _field(8, b"held")
    node = _field(1, b"held") + _field(2, b"texts") + _field(4, b"Identity")
    graph = _field(1, node) + _field(5, tensor) + _field(12, _field(1, b"texts"))
    model = b"\x08\x07" + _field(7, graph) + _field(8, b"\x10\x0d")  # IR 7, opset 13
    session = onnxruntime.InferenceSession(model, _settings({"opt": "none", "threads": "1"}), [_CPU])
    return session.run_with_ort_values(["texts"], {})[0]


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _pack(array: Any, bits: int) -> Any:
    """ONNX Runtime takes the shape from the array, and reads sub-byte elements packed from its start."""
    raw = array.view(f"u{array.itemsize}").copy()
    if bits < 8:
        columns = np.unpackbits(raw.reshape(-1, 1), axis=1, count=bits, bitorder="little")
        dense = np.packbits(columns.reshape(-1), bitorder="little")
        raw.reshape(-1)[: dense.size] = dense
    return raw


def _unpack(value: Any, name: str, bits: int) -> Any:
    size = math.prod(value.shape())
    data = np.frombuffer(ctypes.string_at(value.data_ptr(), -(-size * bits // 8)) if size else b"", np.uint8)
    if bits < 8:
        columns = np.unpackbits(data, count=size * bits, bitorder="little").reshape(size, bits)
        data = np.packbits(columns, axis=1, bitorder="little").reshape(-1)
    return data.view(element_type(name, max(bits // 8, 1))).reshape(value.shape())

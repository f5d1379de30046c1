"""The call of ONNX Runtime's own tool that makes a model like the candidate, with other settings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxparity import progress
from onnxparity.graph import Graph, Node
from onnxparity.graph.load import Model
from onnxparity.graph.precision import FLOAT16, narrowest_type, quantized_nodes
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import Values

_TYPES = {"int8": "QInt8", "uint8": "QUInt8", "int16": "QInt16", "uint16": "QUInt16"}
_DYNAMIC = {"MatMulInteger": "MatMul", "ConvInteger": "Conv", "DynamicQuantizeLSTM": "LSTM"}
_WEIGHT_AT = {"MatMulInteger": 1, "ConvInteger": 1, "QLinearConv": 3, "QLinearMatMul": 3, "QGemm": 3}
_SEVEN_BITS = {"int8": 64, "uint8": 127}
"""The largest weight under `reduce_range`."""
_PATIENCE = 10
"""The tool gets this many times as long as one run of a model, since it runs the model on every sample."""


@dataclass(frozen=True)
class Recipe:
    tool: str
    arguments: dict[str, str]
    """Each as Python."""

    @classmethod
    def like(cls, candidate: Graph) -> "Recipe | None":
        """Read the settings from a file's graph; None for a form that these tools do not make."""
        if not quantized_nodes(candidate):
            keeps_types = all(candidate.spec(name).dtype != FLOAT16 for name in (*candidate.inputs, *candidate.outputs))
            is_float16 = narrowest_type(candidate) == FLOAT16
            return cls("convert_float_to_float16", {"keep_io_types": repr(keeps_types)}) if is_float16 else None
        weights = _weights(candidate)
        if not weights or (kind := weights[0][0].dtype.name) not in _SEVEN_BITS:
            return None
        arguments = {
            "weight_type": f"QuantType.{_TYPES[kind]}",
            "per_channel": repr(any(by_channel for _, by_channel in weights)),
        }
        if all(np.abs(each.astype(int)).max() <= _SEVEN_BITS[kind] for each, _ in weights):
            arguments["reduce_range"] = "True"
        present = {node.op for node in candidate.nodes}
        if "DynamicQuantizeLinear" in present:
            quantized = [original for op, original in _DYNAMIC.items() if op in present]
            looks_up = any(node.op == "Gather" and _is_integer_constant(candidate, node) for node in candidate.nodes)
            return cls(
                "quantize_dynamic", arguments | {"op_types_to_quantize": repr(quantized + ["Gather"] * looks_up)}
            )
        zeros = (candidate.constants.get(node.inputs[-1]) for node in candidate.nodes if node.op == "QuantizeLinear")
        if not (
            activations := next((_TYPES[each.dtype.name] for each in zeros if each and each.dtype.name in _TYPES), None)
        ):
            return None
        form = "QOperator" if present & _WEIGHT_AT.keys() else "QDQ"
        return cls(
            "quantize_static",
            {"quant_format": f"QuantFormat.{form}", "activation_type": f"QuantType.{activations}"} | arguments,
        )

    def by_channel(self) -> "Recipe | None":
        """Give it with a scale for each channel of a weight; None if it has that, or has no scales."""
        has_one_scale = self.arguments.get("per_channel") == "False"
        return replace(self, arguments=self.arguments | {"per_channel": "True"}) if has_one_scale else None

    def without(self, nodes: Sequence[Node]) -> "Recipe":
        names = [node.proto.name for node in nodes]
        if self.tool == "quantize_dynamic":  # which first splits a Gemm, and gives its product this name
            names += [f"{node.proto.name}_MatMul" for node in nodes if node.op == "Gemm"]
        keyword = "nodes_to_exclude" if self.tool.startswith("quantize") else "node_block_list"
        return replace(self, arguments=self.arguments | {keyword: repr(names)})

    @property
    def is_calibrated(self) -> bool:
        return self.tool == "quantize_static"

    def code(self, source: Path, target: Path) -> list[str]:
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        if not self.tool.startswith("quantize"):
            # Unlike the function of that name, the method takes out the casts between two blocked nodes.
            return [
                "import onnx",
                "from onnxruntime.transformers.onnx_model import OnnxModel",
                f"model = OnnxModel(onnx.load({str(source)!r}))",
                f"model.{self.tool}(use_symbolic_shape_infer=False, {arguments})",
                f"model.save_model_to_file({str(target)!r})",
            ]
        names, reader = ("QuantFormat, QuantType", "reader, ") if self.is_calibrated else ("QuantType", "")
        return [
            f"from onnxruntime.quantization import {names}, {self.tool}",
            f"{self.tool}({str(source)!r}, {str(target)!r}, {reader}{arguments})",
        ]

    def run(self, reference: Model, samples: list[Values], workspace: Workspace) -> Path:
        """Run the tool, and give its model. Raises `RunError` if it makes none."""
        progress.say(f"running {self.tool}")
        worker = workspace.once("tools", lambda: workspace.worker("onnxparity.repair.recipe_tools:Tools", None))
        source = workspace.staged(reference)  # as the quantizer writes a file beside its input
        code = "\n".join(self.code(source, target := workspace.new_path(".onnx")))
        worker.call("run", _PATIENCE * workspace.timeout, code=code, samples=samples if self.is_calibrated else [])
        return target


def _weights(graph: Graph) -> list[tuple[np.ndarray, bool]]:
    """List the integer weights of products, each with whether it has a scale for each channel."""
    found = []
    for node in graph.nodes:
        is_read = node.op == "DequantizeLinear" and any(
            each.op in ("Conv", "Gemm", "MatMul") for each in graph.readers.get(node.outputs[0], ())
        )
        place = _WEIGHT_AT.get(node.op, 0 if is_read else None)
        if place is not None and (weight := graph.constants.get(node.inputs[place])) and len(weight.shape) > 1:
            settings = (graph.constants.get(name) for name in node.inputs[place + 1 : place + 3])
            found.append((weight.array(), any(each and each.size > 1 for each in settings)))
    return found


def _is_integer_constant(graph: Graph, node: Node) -> bool:
    table = graph.constants.get(node.inputs[0])
    return bool(table and table.dtype.name in _SEVEN_BITS)

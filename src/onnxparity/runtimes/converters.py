"""The converters from ONNX to PyTorch. A converted module runs exactly as the converter returns it."""

from __future__ import annotations

from typing import Any, ClassVar

from onnxparity.workers.runtime import Options, Remedy, Runtime, Session


class _Converter(Runtime):
    options: ClassVar[dict[str, tuple[str, ...] | None]] = {"mode": ("eval", "train")}
    as_written: ClassVar[Options | None] = {}
    install = 'pip install "onnxparity[converters]"'
    package: ClassVar[str]
    conversion: ClassVar[str]
    """`convert`, as a script would write it."""

    def convert(self, model: Any) -> Any:
        raise NotImplementedError

    def version(self) -> str:
        from importlib import import_module, metadata

        import_module(self.package)
        return f"{self.package} {metadata.version(self.package)}"

    def load(self, path: str, options: Options) -> Session:
        import onnx
        import torch

        from onnxparity.workers.in_torch import leaves, to_array, to_tensor

        model = onnx.shape_inference.infer_shapes(onnx.load(path, format="protobuf"))
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [value.name for value in model.graph.input if value.name not in weights]
        outputs = [value.name for value in model.graph.output]
        module = self.convert(model)
        if "mode" in options:
            module.train(options["mode"] == "train")

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            with torch.no_grad():
                result = module(*(to_tensor(feeds[name]) for name in inputs))
            return {name: to_array(torch.as_tensor(leaf)) for name, (_, leaf) in zip(outputs, leaves(result))}

        return run

    def script(self, options: Options) -> str:
        mode = f"module.train({options['mode'] == 'train'})\n" if "mode" in options else ""
        return (
            f"import onnx, {self.package}, torch\n\n"
            "model = onnx.shape_inference.infer_shapes(onnx.load(path))\n"
            "tensors = [torch.from_numpy(feeds[value.name]) for value in model.graph.input if value.name in feeds]\n"
            f"module = {self.conversion}\n{mode}"
            "with torch.no_grad():\n    outputs = module(*tensors)\n"
            "outputs = [each.numpy() for each in ([outputs] if torch.is_tensor(outputs) else outputs)]"
        )

    def remedies(self, options: Options) -> list[Remedy]:
        if options.get("mode") == "eval":
            return []
        explanation = f"The module from {self.package} is in training mode. In eval mode, these nodes agree."
        return [Remedy("training-mode", {"mode": "eval"}, explanation, "call .eval() on the converted module")]


class Onnx2Torch(_Converter):
    name = "onnx2torch"
    package = "onnx2torch"
    conversion = "onnx2torch.convert(model)"

    def convert(self, model: Any) -> Any:
        import onnx2torch

        return onnx2torch.convert(model)


class Onnx2PyTorch(_Converter):
    name = "onnx2pytorch"
    package = "onnx2pytorch"
    conversion = "onnx2pytorch.ConvertModel(model, experimental=True)"

    def convert(self, model: Any) -> Any:
        import onnx2pytorch

        # Without this it refuses any batch larger than one.
        return onnx2pytorch.ConvertModel(model, experimental=True)

"""The optimizers, as workers run them. Each lists its passes from the general to the particular.

`STAGE/OP` stands for a stage as far as it touches one type of operator.
"""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import onnx


def _save(model: onnx.ModelProto, output: str) -> None:
    onnx.save(model, output, save_as_external_data=True, location=f"{Path(output).name}.data", convert_attribute=True)


class OnnxScript:
    """onnxscript's optimizer. Its passes are its stages, its folding of each operator, and its rewrite rules."""

    _FOLDING = "FoldConstantsPass"
    _STAGES = (
        "RemoveUnusedNodesPass",
        "InlinePass",
        "LiftConstantsToInitializersPass",
        "LiftSubgraphInitializersToMainGraphPass",
        "DeduplicateInitializersPass",
        "CommonSubexpressionEliminationPass",
    )

    def passes(self, ops: list[str]) -> list[str]:
        folds, rules = [f"{self._FOLDING}/{op}" for op in ops], dict.fromkeys(self._rules().values())
        return [*self._STAGES, self._FOLDING, *folds, *rules]

    def _rules(self) -> dict[Any, str]:
        """Name each default rewrite rule. A nameless one is named after the public rule that it is a copy of."""
        from onnxscript import rewriter
        from onnxscript.rewriter.rules import common

        def outline(rule: Any) -> str:
            return re.sub(r"anonymous:\d+", "", str(rule._target_pattern))

        public = {
            outline(copy): name.removesuffix("_rule")
            for name, rule in vars(common).items()
            if name.endswith("_rule") and rule.name is None
            for copy in rule.commute()
        }
        rules = rewriter._DEFAULT_REWRITE_RULES
        return {rule: rule.name or public.get(outline(rule), f"rule_{index}") for index, rule in enumerate(rules)}

    def run(self, path: str, output: str, skipped: list[str]) -> None:
        import onnx_ir
        from onnxscript import optimizer, rewriter

        stages = vars(onnx_ir.passes.common) | vars(optimizer._constant_folding)
        rules = [rule for rule, name in self._rules().items() if name not in skipped]
        idle = [stages[name] for name in skipped if name in stages] + ([] if rules else [rewriter.RewritePass])
        model = onnx_ir.load(path)
        # It has no option for this. Patching its own pipeline keeps the rest exactly as its users get it.
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", rules or list(self._rules())))
            for stage in idle:
                patch = mock.patch.object(stage, "call", lambda _, model: onnx_ir.passes.PassResult(model, False))
                patches.enter_context(patch)
            optimizer.optimize_ir(
                model, should_fold=lambda node: False if f"{self._FOLDING}/{node.op_type}" in skipped else None
            )
        onnx_ir.save(model, output, external_data=f"{Path(output).name}.data")


class OnnxOptimizer:
    """onnxoptimizer, with its passes that fuse and eliminate."""

    def passes(self, ops: list[str]) -> list[str]:
        import onnxoptimizer

        return sorted(onnxoptimizer.get_fuse_and_elimination_passes(), key=lambda name: name.startswith("fuse"))

    def run(self, path: str, output: str, skipped: list[str]) -> None:
        import onnxoptimizer
        from google.protobuf.message import EncodeError

        passes = [name for name in onnxoptimizer.get_fuse_and_elimination_passes() if name not in skipped]
        try:
            _save(onnxoptimizer.optimize(onnx.load(path), passes), output)
        except EncodeError:  # over 2 GB, where it means to take this way itself, but waits for a ValueError
            onnxoptimizer.C.optimize_from_path(path, output, passes, f"{Path(output).name}.data")


class OnnxSlim:
    """onnxslim. Its passes are shape inference, its optimizations and its fusion patterns."""

    def passes(self, ops: list[str]) -> list[str]:
        from onnxslim.core.optimization import OptimizationSettings
        from onnxslim.core.pattern.registry import get_fusion_patterns

        return ["shape_inference", *OptimizationSettings.keys(), *get_fusion_patterns()]

    def run(self, path: str, output: str, skipped: list[str]) -> None:
        import onnxslim
        from onnxslim.core.pattern.registry import get_fusion_patterns

        patterns = [name for name in skipped if name in get_fusion_patterns()]
        slimmed = onnxslim.slim(
            path, skip_optimizations=skipped, skip_fusion_patterns=patterns, no_shape_infer="shape_inference" in skipped
        )
        _save(slimmed, output)


class OnnxSim:
    """onnxsim. Its passes are its three stages and its single optimizers."""

    _STAGES = ("optimization", "shape_inference", "constant_folding")

    def passes(self, ops: list[str]) -> list[str]:
        from onnxsim.onnxsim_cpp2py_export import _list_optimizers

        return [*self._STAGES, *sorted(_list_optimizers(), key=lambda name: name.startswith("fuse"))]

    def run(self, path: str, output: str, skipped: list[str]) -> None:
        import onnxsim

        simplified, _ = onnxsim.simplify(
            path,
            perform_optimization="optimization" not in skipped,
            skipped_optimizers=[name for name in skipped if name not in self._STAGES],
            skip_constant_folding="constant_folding" in skipped,
            skip_shape_inference="shape_inference" in skipped,
        )
        _save(simplified, output)

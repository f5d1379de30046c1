"""One side normalizes with stored, running statistics, and the other with those of its input."""

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, has_a_module, hypothesis
from onnxparity.causes.pytorch.blame import REARRANGING, Blame, module_trace
from onnxparity.evidence.replay.region import Region, main_path
from onnxparity.graph import ops
from onnxparity.graph.model import is_training
from onnxparity.report.statement import statement
from onnxparity.tensors.pattern import fit_channels
from onnxparity.tensors.values import holds_floats, precise

_MEASURING = ops.names("GlobalAveragePool GroupNormalization InstanceNormalization ReduceMean ReduceSum")


@hypothesis("training-mode", has_a_module)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region whose graph gives what the module's normalization would with the other kind of statistics."""
    run = module_trace(region)
    operations = [run.operation_of(node) for node in main_path(region) if node.op not in REARRANGING]
    if not operations or (norm := operations[-1]).name not in ("batch_norm", "instance_norm"):
        return None
    graph, inner, actual = region.replayed.graph, region.values.get(norm.reads[0]), region.actual
    module_measures = bool(norm.numbers[0])  # `training`, or `use_input_stats`
    graph_measures = any(node.op in _MEASURING or is_training(graph, node) for node in graph.nodes)
    if module_measures == graph_measures or not (holds_floats(inner) and holds_floats(actual)):
        return None
    if not inner.shape == actual.shape == region.expected.shape:
        return None
    if graph_measures:
        axes = ((0,) if norm.name == "batch_norm" else ()) + tuple(range(2, inner.ndim))
        inner = precise(inner) - precise(inner).mean(axes, keepdims=True)
        inner = inner / np.sqrt(np.square(inner).mean(axes, keepdims=True) + norm.numbers[2])
    # As for a folded layer, the fit holds if it leaves under a twentieth of the error.
    if not fit_channels(inner, actual)[2] < np.linalg.norm(precise(actual) - precise(region.expected)) / 20:
        return None
    shown, source = other_statistics(module_measures), Blame(norm.module, [norm]).source_in(run)
    if module_measures:
        return of_region(region, "training-mode", shown, CHOOSE_STATISTICS, source=source)
    return of_region(region, "export-mistranslation", shown, source=source)


# What the report says

CHOOSE_STATISTICS = "give the module running statistics (track_running_stats=True), and call .eval() on it"


@statement
def other_statistics(module_measures: bool) -> str:
    running, measuring = ("file", "module") if module_measures else ("module", "file")
    return f"The {running} normalizes with running statistics here, and the {measuring} with those of its input."

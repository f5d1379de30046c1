"""The module responds to an input, and the graph does not."""

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, has_a_module, hypothesis
from onnxparity.evidence.experiments import answers_differently
from onnxparity.evidence.replay.region import Region
from onnxparity.report.statement import statement
from onnxparity.sides.pytorch import ModuleTrace
from onnxparity.sides.side import Run
from onnxparity.tensors.distance import identical
from onnxparity.tensors.values import Array, cast, is_float, same_bits


@hypothesis("input-ignored", has_a_module)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region by an input that changes the module's answer and not the graph's."""
    module, graph = region.traced.run, region.replayed.run
    for name, own in module.inputs.items() if isinstance(module, ModuleTrace) and not graph.failure else ():
        # Only the region that is the first to use the input is about it.
        if own not in region.traced.graph.inputs or own in region.sources.values():
            continue
        changed = module.sample | {name: _another(module.sample[name])}
        ours, theirs = module.rerun(changed), graph.rerun(changed)
        if answers_differently(module, ours) and not theirs.failure and identical(graph.outputs, theirs.outputs):
            if name not in graph.inputs and _agrees_without(module, own, graph):
                shown, advice = input_not_exported(name), export_input(name)
                return of_region(region, "input-ignored", shown, advice)
            advice = OWN_TENSORS if name in graph.inputs else use_through_torch(name)
            return of_region(region, "input-ignored", input_ignored(name, name in graph.inputs), advice)
    return None


def _agrees_without(module: Run, name: str, graph: Run) -> bool:
    """Say whether the graph gives what the module does when an argument is left out."""
    assert isinstance(module, ModuleTrace)
    without = module.under(omitted=(name,))
    return not without.failure and not answers_differently(without, graph)


def _another(array: Array) -> Array:
    """Make other values of the same kind, which the module is likely to accept."""
    moved = np.roll(array, 1)
    if not same_bits(moved, array):
        return np.asarray(moved)
    changed = array.copy()
    half = array.reshape(-1)[::2]
    changed.reshape(-1)[::2] = cast(half + 0.5, array.dtype) if is_float(array.dtype) else half == 0
    return changed


# What the report says

OWN_TENSORS = "give the exporter a separate tensor for each example input, and use each through torch operations only"


@statement
def input_ignored(name: str, is_declared: bool) -> str:
    fact = "declares it but does not use it" if is_declared else "has no such input, so the example's value is built in"
    return f"The module's outputs follow the input \"{name}\", and the graph's do not: it {fact}."


@statement
def input_not_exported(name: str) -> str:
    return f'"{name}" was not exported: the file has no such input, and gives what the module does without it.'


def use_through_torch(name: str) -> str:
    return f'use "{name}" through torch operations only: numpy, .item() and .tolist() hide it from the exporter'


def export_input(name: str) -> str:
    return f'export with "{name}" among the example inputs'

"""The module responds to an input, and the graph does not."""

import numpy as np

from onnxparity.causes.finding import finding_in
from onnxparity.errors import RunError
from onnxparity.findings import Finding
from onnxparity.localize.region import Region
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.distance import identical
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.tensors.values import Array, cast, is_float, same_bits
from onnxparity.trial import Trial


def explain(region: Region, trial: Trial, module: ModuleRun) -> Finding | None:
    graph = region.subject.run
    if graph.failure:
        return None
    for name, own in module.inputs.items():
        # Only the region that is the first to use the input is about it.
        if own not in region.base.graph.inputs or own in region.sources.values():
            continue
        changed = Trial(trial.pair, trial.sample | {name: _another(trial.sample[name])}, given=False)
        ours, theirs = (
            (changed.reference, changed.candidate)
            if module.role == "reference"
            else (changed.candidate, changed.reference)
        )
        try:
            if Allowance.assumed(module.outputs).admits(ours.outputs) or not identical(graph.outputs, theirs.outputs):
                continue
        except RunError:
            continue
        if name in graph.inputs:
            fact = "declares it but does not use it"
            fix = (
                "give the exporter a separate tensor for each example input, and use each through torch operations only"
            )
        else:
            fact = "has no such input, so the example's value is built in"
            fix = f'use "{name}" through torch operations only: numpy, .item() and .tolist() hide it from the exporter'
        summary = f"The module's outputs follow the input \"{name}\", and the graph's do not: it {fact}."
        return finding_in(region, "input-ignored", summary, fix)
    return None


def _another(array: Array) -> Array:
    """Other values of the same kind, which the module is likely to accept."""
    moved = np.roll(array, 1)
    if not same_bits(moved, array):
        return np.asarray(moved)
    changed = array.copy()
    changed.reshape(-1)[::2] = (
        cast(array.reshape(-1)[::2] + 0.5, array.dtype) if is_float(array.dtype) else array.reshape(-1)[::2] == 0
    )
    return changed

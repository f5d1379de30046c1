"""Why a module and its exported nodes differ on the same input."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from onnxparity.causes import exported_weights, frozen, ignored, precision, tie
from onnxparity.causes.finding import finding_in
from onnxparity.errors import RunError
from onnxparity.findings import Finding
from onnxparity.graph.edit import in_inference_mode, is_training
from onnxparity.localize.naming import nodes_to_name
from onnxparity.localize.region import Region
from onnxparity.noise.allowance import Allowance
from onnxparity.scenarios.axes import dynamic_axes, resized
from onnxparity.scenarios.generate import Hints
from onnxparity.scenarios.roles import Roles
from onnxparity.scenarios.vary import Variations
from onnxparity.sides.pytorch.blame import Blame, blame
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.sides.run import GraphRun
from onnxparity.sides.stand_ins import on_another_runtime
from onnxparity.tensors.values import Values
from onnxparity.trial import Trial
from onnxparity.wording import listing

_MOST_TRIES = 16


class Export:
    def __init__(self, trial: Trial, run: ModuleRun) -> None:
        self.trial = trial
        self.run = run
        self._found_agreeing: list[ModuleRun | None] = []

    def agreeing(self, region: Region) -> ModuleRun | None:
        """The module's run on an input on which the sides agree."""
        if not self._found_agreeing:
            samples = islice(self._other_samples(region), _MOST_TRIES)
            trials = (Trial(self.trial.pair, sample, given=False) for sample in samples)
            found = self.trial.origin or next(filter(_agrees, trials), None)
            self._found_agreeing.append(getattr(found, self.run.role) if found else None)
        return self._found_agreeing[0]

    def _other_samples(self, region: Region) -> Iterator[Values]:
        """Guesses at the example that the model was exported with: first the sizes that the graph holds."""
        sample, wanted = self.trial.sample, self.trial.pair.wanted
        constants = [
            each for each in region.subject.graph.used_constants.values() if each.dtype.kind == "i" and each.size <= 8
        ]
        sizes = {int(size) for constant in constants for size in constant.array().flat if 1 < size <= 4096}
        for axis in dynamic_axes(wanted, sample):
            yield from (resized(sample, axis, size) for size in sorted(sizes - {axis.size})[:4])
        yield from (variation.sample for variation in Variations(sample, wanted, Roles(), Hints(), 0).gentler())

    def explain(self, region: Region) -> Finding:
        place = blame(region, self.run)
        finding = (
            ignored.explain(region, self.trial, self.run)
            or _graph_in_training_mode(region)
            or exported_weights.explain(region, self.run)
            or tie.explain(region)
            or precision.explain(region)
        )
        other = None if finding else self.agreeing(region)
        if other and (found := frozen.explain(region, place, self.run, other)):
            finding, place = found
        return placed(finding or _runtime(region) or _mistranslation(region, place), place, self.run)


def _agrees(trial: Trial) -> bool:
    return not trial.has_failed() and Allowance.assumed(trial.reference.outputs).admits(trial.candidate.outputs)


def placed(finding: Finding, place: Blame, run: ModuleRun) -> Finding:
    submodule = run.side.submodules[place.module]
    finding.module, finding.module_class = place.module, submodule.class_name
    source = place.source or submodule.definition
    finding.source = source and source.removeprefix(f"{Path.cwd()}{os.sep}")
    return finding


def _mistranslation(region: Region, place: Blame) -> Finding:
    calls = listing(dict.fromkeys(operation.name for operation in place.operations))
    nodes = listing(nodes_to_name(region, region.subject), 4)
    if place.is_missing:
        summary = f"The graph has nothing for the module's {calls}. Given their result, the nodes after them agree."
        fix = "export the whole module; and write in-place changes, through views above all, as plain assignments"
    elif not place.operations:
        summary = f"The graph applies {nodes} to a value that the module returns as it is."
        fix = "look for code that runs only during export; a guess is a branch on torch.onnx.is_in_onnx_export()"
    else:
        summary = f"The module's {calls} and the exported {nodes} compute different functions."
        fix = f"write {calls} with other operations, or export with the other exporter (dynamo=) or a newer opset"
    return finding_in(region, "export-mistranslation", summary, fix)


def _runtime(region: Region) -> Finding | None:
    """The export is right if another runtime gets the module's result from it."""
    subject = region.subject
    assert isinstance(subject.run, GraphRun)
    other = on_another_runtime(subject.run.side).engine
    result = subject.result(other)
    # A piece that does not run gives no measure of its rounding.
    is_right = not isinstance(result, RunError) and Allowance.assumed({"": region.expected}).admits({"": result})
    if not (is_right if isinstance(region.actual, RunError) else region.is_cured(result)):
        return None
    summary = f"These nodes agree with the module on {other.describe()}, and not on {subject.engine.describe()}."
    return finding_in(region, "runtime-kernel", summary)


def _graph_in_training_mode(region: Region) -> Finding | None:
    graph = region.subject.graph
    training = [node for node in graph.nodes if is_training(graph, node)]
    if not training or not region.is_cured(region.subject.edited(in_inference_mode(graph)).result()):
        return None
    summary = f"{listing(training)} was exported in training mode. In inference mode, it agrees with the module."
    finding = finding_in(region, "training-mode", summary, "call .eval() before the export", training)
    finding.at_fault = region.subject.run.role
    return finding

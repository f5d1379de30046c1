"""Why a module and its exported nodes differ on the same input."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxparity.errors import RunError
from onnxparity.explain import frozen, ignored, precision, tie
from onnxparity.explain.finding import finding_in
from onnxparity.findings import Finding
from onnxparity.graph.changes import constant_difference
from onnxparity.graph.constant import Constant
from onnxparity.graph.edit import in_inference_mode, is_training, with_constants
from onnxparity.locate.modules import Blame, blame, folded
from onnxparity.locate.naming import nodes_to_name
from onnxparity.locate.region import Region
from onnxparity.noise.allowance import Allowance
from onnxparity.tensors.values import Array, cast, is_float, precise
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.run import GraphRun
from onnxparity.trial.stand_ins import on_another_runtime
from onnxparity.trial.trial import Trial
from onnxparity.wording import listing, quoted

_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


@dataclass(frozen=True)
class Export:
    trial: Trial
    run: ModuleRun
    agreeing: Callable[[Region], ModuleRun | None]
    """Finds the module's run on an input on which the sides agree."""

    def explain(self, region: Region) -> Finding:
        place = blame(region, self.run)
        finding = (
            ignored.explain(region, self.trial, self.run)
            or _graph_in_training_mode(region)
            or _weights(region, self.run)
            or tie.explain(region)
            or precision.explain(region)
            or _runtime(region)
        )
        if (
            finding is None
            and (other := self.agreeing(region))
            and (found := frozen.explain(region, place, self.run, other))
        ):
            finding, place = found
        return placed(finding or _mistranslation(region, place), place, self.run)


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
        fix = "remove the code that runs only during export, such as a branch on torch.onnx.is_in_onnx_export()"
    else:
        summary = f"The module's {calls} and the exported {nodes} compute different functions."
        fix = f"write {calls} with other operations, or export with the other exporter (dynamo=) or a newer opset"
    return finding_in(region, "export-mistranslation", summary, fix)


def _weights(region: Region, run: ModuleRun) -> Finding | None:
    """The difference goes when the module's weights are put into the graph."""
    graph = region.subject.graph
    names = list(dict.fromkeys(name for node in region.base.graph.nodes for name in run.operation_of(node).weights))
    theirs = {name: constant.array() for name, constant in graph.used_constants.items() if is_float(constant.dtype)}
    if not names or not theirs or isinstance(region.actual, RunError):
        return None
    ours = run.side.weights(names)
    for node in region.base.graph.nodes:
        if node.op in _GATES and (own_weights := run.operation_of(node).weights):
            ours = _as_recurrent({name: ours[name] for name in own_weights}, _GATES[node.op])
        elif node.op == "_weight_norm":  # the export holds the product
            ours = {
                run.operation_of(node).weights[0]: run.trace.values[node.outputs[0]],
                **{name: array for name, array in ours.items() if name not in run.operation_of(node).weights},
            }
    if fold := folded(region, run):
        own, *bias = run.operation_of(fold.layer).weights
        ours = {
            own: ours[own] * fold.scale.reshape(-1, *[1] * (ours[own].ndim - 1)),
            "bias": fold.shift + fold.scale * (ours[bias[0]] if bias else 0),
        }
    for pairs in _pairings(ours, theirs):
        constants = {name: Constant.of(cast(array, theirs[name].dtype)) for name, (_, array) in pairs.items()}
        if region.admits(region.subject.edited(with_constants(graph, constants)).result()):
            differences = {own: constant_difference(array, theirs[name]) for name, (own, array) in pairs.items()}
            told = [
                f'The graph\'s copy of "{own}" {difference}.' for own, difference in differences.items() if difference
            ]
            if fold:
                told = [
                    f"The graph's weights are not those of {quoted(run.operation_of(fold.guilty).weights, 2)}, folded."
                ]
            fix = "export this very module, and load its checkpoint with strict=True"
            return finding_in(
                region, "weights-differ", " ".join([*told[:3], "With the module's weights, the nodes agree."]), fix
            )
    return None


def _pairings(ours: dict[str, Array], theirs: dict[str, Array]) -> Iterator[dict[str, tuple[str, Array]]]:
    """For each of the graph's constants, the weight that it may stand for. Exporters transpose and reshape them."""
    for transposed in (False, True):  # nothing tells which way round a square matrix is
        pairs: dict[str, tuple[str, Array]] = {}
        for own, weight in ours.items():
            layouts = [weight, weight.T][:: -1 if transposed else 1] if weight.ndim == 2 else [weight]
            fitting = [
                (name, layout.reshape(array.shape))
                for layout in layouts
                for name, array in theirs.items()
                if name not in pairs and np.squeeze(array).shape == np.squeeze(layout).shape
            ]
            if fitting:
                # The graph's order of constants is the module's, so that settles it where no values are near.
                name, array = min(
                    fitting, key=lambda fit: not np.allclose(precise(fit[1]), precise(theirs[fit[0]]), 1e-3, 1e-6)
                )
                pairs[name] = own, array
        if pairs:
            yield pairs


def _as_recurrent(weights: dict[str, Array], gates: tuple[int, ...]) -> dict[str, Array]:
    """ONNX orders a recurrent layer's gates differently, joins its two biases, and stacks its directions."""
    ordered = {
        name: np.concatenate([np.split(array, len(gates))[gate] for gate in gates]) for name, array in weights.items()
    }
    joined = {name: array for name, array in ordered.items() if "bias_hh" not in name}
    joined |= {
        name: np.concatenate([array, ordered[name.replace("_ih", "_hh")]])
        for name, array in joined.items()
        if "bias_ih" in name
    }
    return {
        name: np.stack([joined[each] for each in (name, f"{name}_reverse") if each in joined])
        for name in joined
        if not name.endswith("_reverse")
    }


def _runtime(region: Region) -> Finding | None:
    """The export is right if another runtime gets the module's result from it."""
    subject = region.subject
    assert isinstance(subject.run, GraphRun)
    other = on_another_runtime(subject.run.side).engine
    result = subject.result(other)
    # A piece that does not run gives no measure of its rounding.
    is_right = not isinstance(result, RunError) and Allowance.assumed({"": region.expected}).admits({"": result})
    if not (is_right if isinstance(region.actual, RunError) else region.admits(result)):
        return None
    summary = f"These nodes agree with the module on {other.describe()}, and not on {subject.engine.describe()}."
    return finding_in(region, "runtime-kernel", summary)


def _graph_in_training_mode(region: Region) -> Finding | None:
    graph = region.subject.graph
    training = [node for node in graph.nodes if is_training(graph, node)]
    if not training or not region.admits(region.subject.edited(in_inference_mode(graph)).result()):
        return None
    summary = f"{listing(training)} was exported in training mode. In inference mode, it agrees with the module."
    finding = finding_in(region, "training-mode", summary, "call .eval() before the export", training)
    finding.at_fault = region.subject.run.role
    return finding

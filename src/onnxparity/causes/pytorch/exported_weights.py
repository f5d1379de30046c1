"""The difference goes when the module's weights are put into the graph, laid out as an exporter would have them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, has_a_module, hypothesis
from onnxparity.causes.pytorch.blame import Fold, folded, module_trace
from onnxparity.errors import RunError
from onnxparity.evidence.replay.region import Region
from onnxparity.graph import Constant
from onnxparity.graph.edit import with_constants, with_nodes
from onnxparity.graph.likeness import constant_difference
from onnxparity.repair.fixes import GraphFix
from onnxparity.report.statement import Nodes, Text, statement
from onnxparity.sides.pytorch import ModuleTrace
from onnxparity.tensors.values import Array, cast, is_float, precise
from onnxparity.wording import listing, quoted

Weights = dict[str, Array]

_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
"""PyTorch's gates, in ONNX's order."""


@hypothesis("weights-differ", has_a_module)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region that is fixed by putting the module's weights into the graph."""
    run = module_trace(region)
    graph = region.replayed.graph
    theirs = {name: constant.array() for name, constant in graph.used_constants.items() if is_float(constant.dtype)}
    if not theirs or isinstance(region.actual, RunError):
        return None
    fold = folded(region, run)
    for pairs in _pairings(_folded(fold, run) if fold else _as_exported(region, run), theirs):
        constants = {name: Constant.of(cast(array, theirs[name].dtype)) for name, (_, array) in pairs.items()}
        if not region.is_fixed_by(region.replayed.edited(with_constants(graph, constants)).result()):
            continue
        if fold:
            changes = [folded_weights_changed(run.operation_of(fold.guilty).weights)]
        else:
            hows = {own: constant_difference(array, theirs[name]) for name, (own, array) in pairs.items()}
            changes = [exported_weight_changed(own, how) for own, how in hows.items() if how]
        # Three changes keep the finding short.
        shown = exported_weights_differ(changes[:3])
        found = of_region(region, "weights-differ", shown, EXPORT_THIS_MODULE)
        wrong = {name: new for name, new in constants.items() if not _is_near(new.array(), theirs[name])}
        return _blamed_on_sharing(found, wrong, region, problem)
    return None


def _blamed_on_sharing(found: Explanation, wrong: dict[str, Constant], region: Region, problem: Problem) -> Explanation:
    """Clear the checkpoint, if each wrong constant is the right one for another node that reads it too."""
    regions, whole = problem.experiments.localized, region.replayed.run.graph
    faulty = [each for fault in (regions.faults if regions else ()) for each in fault.regions]
    suspects = {node.label for each in (region, *faulty) for node in each.replayed.graph.nodes}
    others = [[node for node in whole.readers.get(name, ()) if node.label not in suspects] for name in wrong]
    if not (others and all(others)):
        return found
    names = {name: f"{name}~own" for name in wrong}
    nodes = [node.renamed(names, {}) for node in region.replayed.graph.nodes]
    own = {names[name]: constant for name, constant in wrong.items()}
    fix = GraphFix(region.replayed.run.role, lambda graph: with_nodes(with_constants(graph, own), nodes))
    told = constants_shared(list(wrong), [readers[0] for readers in others])
    return replace(found, advice=OWN_CONSTANTS, details=[told, *found.details], fixes=[fix])


def _is_near(ours: Array, theirs: Array) -> bool:
    """The tolerance is wide enough for a weight that was exported in float16."""
    return np.allclose(precise(ours), precise(theirs), 1e-3, 1e-6)


def _as_exported(region: Region, run: ModuleTrace) -> Weights:
    weights: Weights = {}
    for operation in map(run.operation_of, region.traced.graph.nodes):
        if not operation.weights:
            continue
        if operation.name == "_weight_norm":  # the export holds the product
            weights[operation.weights[0]] = run.unfused_trace().values[operation.outputs[0]]
        elif operation.name in _GATES:
            weights |= _recurrent(run.side.weights(operation.weights), _GATES[operation.name])
        else:
            weights |= run.side.weights(operation.weights)
    return weights


def _folded(fold: Fold, run: ModuleTrace) -> Weights:
    (name, kernel), *bias = run.side.weights(run.operation_of(fold.layer).weights).items()
    scale = fold.scale.reshape(-1, *[1] * (kernel.ndim - 1 - ("transpose" in fold.layer.op)))
    if kernel.shape[-scale.ndim] != fold.scale.size:  # a grouped transposed convolution
        return {}
    return {name: kernel * scale, "bias": fold.shift + fold.scale * (bias[0][1] if bias else 0)}


def _recurrent(weights: Weights, gates: tuple[int, ...]) -> Weights:
    """Lay out a recurrent layer's weights as ONNX does: gates reordered, biases joined, directions stacked."""
    own = {name: array for name, array in weights.items() if "_ih_" in name or "_hh_" in name}
    parts = {name: np.split(array, len(gates)) for name, array in own.items()}
    joined = {name: np.concatenate([parts[name][gate] for gate in gates]) for name in own}
    for name in [name for name in joined if "bias_ih" in name]:
        joined[name] = np.concatenate([joined[name], joined.pop(name.replace("bias_ih", "bias_hh"))])
    forward = [name for name in joined if not name.endswith("_reverse")]
    return {name: np.stack([joined[each] for each in (name, f"{name}_reverse") if each in joined]) for name in forward}


def _pairings(ours: Weights, theirs: Weights) -> Iterator[dict[str, tuple[str, Array]]]:
    """Yield guesses at the weight that each of the graph's constants stands for, transposed or reshaped as need be."""
    for order in (1, -1):  # nothing tells which way round a square matrix is
        pairs: dict[str, tuple[str, Array]] = {}
        for own, weight in ours.items():
            fitting = [
                (name, layout.reshape(array.shape))
                for layout in ([weight, weight.T][::order] if weight.ndim == 2 else [weight])
                for name, array in theirs.items()
                if name not in pairs and np.squeeze(array).shape == np.squeeze(layout).shape
            ]
            near = [fit for fit in fitting if _is_near(fit[1], theirs[fit[0]])]
            # The graph's order of constants is the module's, so that settles it where no values are near.
            for name, array in (near or fitting)[:1]:
                pairs[name] = own, array
        if pairs:
            yield pairs


# What the report says

EXPORT_THIS_MODULE = "export this very module, with its checkpoint loaded strictly"
OWN_CONSTANTS = "give this layer its own weight or bias, as --fix FILE does, or export with optimize=False"


@statement
def constants_shared(names: Iterable[str], readers: Nodes) -> str:
    return f"This layer shares {quoted(names)} with {listing(readers)}, for which the values are right."


@statement
def exported_weights_differ(changes: Sequence[Text]) -> str:
    return " ".join([*map(str, changes), "With the module's weights, the nodes agree."])


@statement
def exported_weight_changed(name: str, how: Text) -> str:
    return f'The graph\'s copy of "{name}" {how}.'


@statement
def folded_weights_changed(names: Iterable[str]) -> str:
    return f"The graph's weights are not those of {quoted(names, 2)}, folded."

"""The nodes are right, and the difference goes when the other side's constants are put in."""

from itertools import product

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem
from onnxparity.graph import Constant
from onnxparity.graph.edit import with_constants
from onnxparity.localize.region import Region
from onnxparity.report import advice, evidence
from onnxparity.tensors.values import cast


def in_region(region: Region, problem: Problem) -> Explanation | None:
    if not region.base.can_run:
        return None
    reference, candidate = region.by_role
    edits = [change for change in region.changes if change.constants]
    pairs = dict(change.constants[::-1] for change in edits if change.constants)
    if not pairs:
        return _dequantized(region)
    right, wrong = reference.graph.constants, candidate.graph.constants
    originals = {own: Constant.of(cast(right[theirs].array(), wrong[own].dtype)) for own, theirs in pairs.items()}
    result = candidate.edited(with_constants(candidate.graph, originals)).result()
    if not region.is_cured(result, instead_of=region.results_by_role[0]):
        return None
    shown = evidence.files_differ([change.what for change in edits[:4]], 0)
    nodes = [node for change in edits for node in change.nodes]
    return of_region(region, "weights-differ", shown, advice.restore_constants(pairs.values()), nodes)


def _dequantized(region: Region) -> Explanation | None:
    """Test the same where the candidate stores in integers what the reference's node reads in the same place."""
    reference, candidate = (part.graph for part in region.by_role)
    originals: dict[str, str] = {}
    readers = []
    for node, peer in product(candidate.nodes, reference.nodes):
        for own, theirs in zip(node.inputs, peer.inputs, strict=False) if node.op == peer.op else ():
            maker = candidate.producer.get(own)
            is_weight = maker and maker.op == "DequantizeLinear" and own not in candidate.variable
            if is_weight and theirs in reference.constants:
                originals[own] = theirs
                readers.append(node)
    kept = [node for node in candidate.nodes if node.outputs[0] not in originals]
    graph = candidate.rebuilt(kept, {own: reference.constants[theirs] for own, theirs in originals.items()})
    if not originals or not region.is_cured(region.by_role[1].edited(graph).result(), region.results_by_role[0]):
        return None
    shown = evidence.quantized_weights_differ(dict.fromkeys(readers).keys(), originals.values())
    return of_region(region, "weights-differ", shown, advice.restore_constants(originals.values()), readers)

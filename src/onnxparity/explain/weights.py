"""The nodes are right, and the difference goes when the other side's constants are put in."""

from onnxparity.explain.finding import finding_in
from onnxparity.findings import Finding
from onnxparity.graph.constant import Constant
from onnxparity.graph.edit import with_constants
from onnxparity.locate.region import Region
from onnxparity.tensors.values import cast
from onnxparity.wording import quoted


def explain(region: Region) -> Finding | None:
    reference, candidate = region.by_role
    edits = [change for change in region.changes if change.constants]
    pairs = dict(change.constants[::-1] for change in edits if change.constants)
    if not pairs:
        return None
    originals = {
        own: Constant.of(cast(reference.graph.constants[theirs].array(), candidate.graph.constants[own].dtype))
        for own, theirs in pairs.items()
    }
    result = candidate.edited(with_constants(candidate.graph, originals)).result()
    if not region.is_cured(result, instead_of=region.results_by_role[0]):
        return None
    summary = " ".join(change.text for change in edits[:4])
    nodes = [node for change in edits for node in change.nodes]
    return finding_in(region, "weights-differ", summary, f"restore {quoted(pairs.values())} from the reference", nodes)

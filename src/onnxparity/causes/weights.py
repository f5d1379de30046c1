"""The nodes are right, and the difference goes when the other side's constants are put in."""

from collections.abc import Iterable

from onnxparity.causes.explanation import Explanation, files_differ, of_region
from onnxparity.causes.problem import Problem, hypothesis
from onnxparity.evidence.replay.region import Region
from onnxparity.graph import Constant
from onnxparity.graph.edit import with_constants
from onnxparity.tensors.values import cast
from onnxparity.wording import quoted


@hypothesis("weights-differ")
def in_region(region: Region, problem: Problem) -> Explanation | None:
    if not region.traced.can_run:
        return None
    reference, candidate = region.by_role
    edits = [change for change in region.changes if change.constants]
    pairs = dict(change.constants[::-1] for change in edits if change.constants)
    if not pairs:
        return None
    right, wrong = reference.graph.constants, candidate.graph.constants
    originals = {own: Constant.of(cast(right[theirs].array(), wrong[own].dtype)) for own, theirs in pairs.items()}
    result = candidate.edited(with_constants(candidate.graph, originals)).result()
    if not region.is_fixed_by(result, instead_of=region.results_by_role[0]):
        return None
    shown = files_differ([change.what for change in edits[:4]], 0)
    nodes = [node for change in edits for node in change.nodes]
    return of_region(region, "weights-differ", shown, restore_constants(pairs.values()), nodes)


# What the report says


def restore_constants(names: Iterable[str]) -> str:
    return f"restore {quoted(names)} from the reference"

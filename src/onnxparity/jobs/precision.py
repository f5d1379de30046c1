"""What a float16 or quantized candidate costs in accuracy, and which regions that comes from."""

from onnxparity.findings import Precision, Share
from onnxparity.graph.edit import is_narrow
from onnxparity.locate.naming import nodes_to_name
from onnxparity.locate.replay import Replayer
from onnxparity.locate.shares import Stretch, shares
from onnxparity.noise.accuracy import Tally
from onnxparity.noise.coarseness import coarseness_rank, narrowest_type, quantized_nodes
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.trial.pair import Pair
from onnxparity.trial.run import GraphRun

_RUNS = 40
_MOST_SHOWN = 10


def reduced_kind(pair: Pair) -> str | None:
    """How the candidate rounds more than the reference, if it does."""
    reference, candidate = pair.reference, pair.candidate
    if not isinstance(candidate, OnnxSide):
        return None
    if isinstance(reference, OnnxSide) and coarseness_rank(reference.graph) >= coarseness_rank(candidate.graph):
        return None
    if quantized_nodes(candidate.graph):
        return "quantized"
    narrowest = narrowest_type(candidate.graph)
    return narrowest.name if is_narrow(narrowest) else None


def can_rank(replayer: Replayer) -> bool:
    return replayer.subject.role == "candidate" and isinstance(replayer.base, GraphRun) and not replayer.subject.failure


def precision_of(kind: str, tally: Tally, replayer: Replayer | None) -> Precision:
    ranked = shares(replayer, _RUNS) if replayer and can_rank(replayer) else []
    return Precision(
        kind, tally.accuracies(), [_share(each, replayer) for each in ranked[:_MOST_SHOWN] if replayer and each.share]
    )


def _share(stretch: Stretch, replayer: Replayer) -> Share:
    """A stretch goes by its first and last region."""
    regions = [replayer.region(target, None) for target in dict.fromkeys([stretch.targets[0], stretch.targets[-1]])]
    ours, theirs = (
        [node.label for region in regions for node in nodes_to_name(region, region.by_role[side])] for side in (0, 1)
    )
    return Share(round(stretch.share, 4), len(stretch.targets), ours, theirs)

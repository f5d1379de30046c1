"""A recurrent node is told how long each row is, where the source has a mask of any steps."""

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, has_a_foreign_side, hypothesis
from onnxparity.evidence.examine import passes
from onnxparity.evidence.replay.region import Region
from onnxparity.report.statement import NodeName, statement
from onnxparity.tensors.values import Array, is_text


@hypothesis("export-mistranslation", has_a_foreign_side)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    recurrent = (node for node in region.replayed.graph.nodes if node.op in ("GRU", "LSTM", "RNN"))
    if region.traced.can_run or not (node := next((each for each in recurrent if any(each.inputs[4:5])), None)):
        return None
    trial = problem.trial
    arrays = {name: each for name, each in trial.sample.items() if np.ndim(each) > 1 and not is_text(each.dtype)}
    for name, is_padding in ((name, _padding(array)) for name, array in arrays.items()):
        if (is_padding[:, :-1] > is_padding[:, 1:]).any():
            places = np.arange(len(is_padding))[:, None], np.argsort(is_padding, axis=1, kind="stable")
            moved = {own: each[places] for own, each in arrays.items() if each.shape[:2] == is_padding.shape}
            if passes(trial.pair.run(trial.sample | moved, given=trial.given), problem.tolerance):
                return of_region(region, "export-mistranslation", mask_as_lengths(node, name), PAD_AT_THE_END, [node])
    return None


def _padding(array: Array) -> Array:
    """Mark the steps at which a row is all zero."""
    return np.asarray((array == 0).all(axis=tuple(range(2, array.ndim))))


# What the report says

PAD_AT_THE_END = 'pad at the end, as pad_sequences does with padding="post"'


@statement
def mask_as_lengths(node: NodeName, name: str) -> str:
    return (
        f"{node} takes the mask for sequence_lens, which says only where a row ends. "
        f'With the padding of "{name}" moved to the end, the sides agree.'
    )

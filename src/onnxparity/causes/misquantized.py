"""A quantized piece stores other weights than the reference's, rounded, or reads a grid wrongly."""

from onnxparity.causes.explanation import Explanation, files_differ, of_region
from onnxparity.causes.problem import Problem, has_low_precision, hypothesis
from onnxparity.evidence.replay.region import Region

_MOST_CHANGES = 2


@hypothesis("weights-differ", has_low_precision)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    if not (wrong := region.misquantization()):
        return None
    shown = files_differ(wrong.what[:_MOST_CHANGES], len(wrong.what[_MOST_CHANGES:]))
    found = of_region(region, "weights-differ", shown, QUANTIZE_AGAIN, wrong.nodes)
    found.details, found.at_fault = [times_correct_rounding(wrong.growth)], region.replayed.run.role
    return found


# What the report says

QUANTIZE_AGAIN = "quantize this node again from the reference, or leave it in float32"


def times_correct_rounding(growth: float) -> str:
    # From here on the figure says only that correct rounding leaves next to nothing.
    amount = f"{growth:,.1f} times" if growth < 1000 else "far more than"
    return f"On the same input, that makes the error here {amount} what correct rounding leaves."

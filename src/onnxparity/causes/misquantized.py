"""A quantized piece stores other weights than the reference's, rounded, or reads a grid wrongly."""

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem
from onnxparity.localize.region import Region
from onnxparity.report import advice, details, evidence

_MOST_CHANGES = 2


def in_region(region: Region, problem: Problem) -> Explanation | None:
    if not (wrong := region.misquantization()):
        return None
    shown = evidence.files_differ(wrong.what[:_MOST_CHANGES], len(wrong.what[_MOST_CHANGES:]))
    found = of_region(region, "weights-differ", shown, advice.QUANTIZE_AGAIN, wrong.nodes)
    found.details, found.at_fault = [details.times_correct_rounding(wrong.growth)], region.subject.run.role
    return found

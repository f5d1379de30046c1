"""The one line that answers "whether"."""

import math
from collections.abc import Collection, Iterable
from pathlib import Path

from onnxparity.findings import Gap, Optimization, Reason, Requirement, Role, SetAside, Verdict
from onnxparity.policy import FLOAT_CEILING
from onnxparity.report.statement import NodeName, Nodes, statement
from onnxparity.wording import listing, percent, quoted

REASONS: dict[Reason, str] = {
    "rejected": "the reference's model does not take it",
    "blank": "every output is empty or all NaN",
    "empty": "every output is empty",
    "out of range": "float16 does not bear values of that size",
    "nan": "an output holds a NaN: pass --inputs like the real ones, or keep generated ones valid with --range",
    "not as written": "the model cannot be run with its float16 results rounded: --float16 as-run leaves that out",
    "incomplete": "a part of the evidence could not be had",
    "unanswered": "the recording has fewer answers than there are samples: record them all, or pass only those",
    "drowned": "on generated inputs, rounding drowns what varies in an output: pass --inputs like the real ones",
    "no real inputs": "converted correctly; pass --inputs to learn whether it keeps its answers",
    "clipped": "a value goes outside its calibrated range",
    "swamped": "rounding alone swamps an output",
    "masked": "the sides differ only in wholly masked rows, where a narrow type clamps the mask",
    "tolerance": "rounding alone takes the outputs past your tolerance",
    "too few samples": "a metric misses its bound, but the rows are too few to be sure",
    "dropout": "a Dropout is in training mode: turn it off",
    "random": "each side draws its own random numbers",
    "too many regions": "more regions differ than are examined, though none of those reaches an output",
    "not on the device": "the provider took none of the nodes, so nothing was tested on the device",
    "unmeasured": "only an ONNX model shows what quantization should cost: compare with one, or pass --require",
}
_LIMITS = {">=": "at least", "<=": "at most", ">": "over", "<": "under"}
_MANY_TIMES = 100


def of_outputs(verdict: Verdict, outputs: list[Gap]) -> str:
    """Tell of the output that matters most to the verdict."""
    if verdict == "identical" or not outputs:
        return "the same bits on every input that was compared"
    if ruined := [gap for gap in outputs if gap.is_ruined]:
        worst = max(ruined, key=lambda gap: gap.error_to_spread or 0)
        is_in_part = worst.error_to_spread is not None and worst.error_to_spread <= FLOAT_CEILING
        deed = "erases part of" if is_in_part else "ruins"
        return f'rounding {deed} output "{worst.name}", which is {share_of_spread(worst)}'
    if verdict == "equivalent":
        if noisy := [gap for gap in outputs if gap.basis == "noisy reference"]:
            return f'every region agrees; output "{noisy[0].name}" is no evidence, as rounding swamps the reference'
        # Outputs that a harmless tie changed are told of in a note.
        rounded = [gap for gap in outputs if gap.agrees and gap.max_error]
        if not rounded and not all(gap.agrees for gap in outputs):
            return "the outputs differ only as the note says"
        outputs = rounded or outputs
    worst = max(outputs, key=lambda gap: (not gap.agrees, gap.mismatch is not None, gap.max_error or 0))
    subject = f'output "{worst.name}"'
    if worst.mismatch:
        return f"{subject} {worst.mismatch}"
    if not worst.max_error:
        differing = f"{subject} differs in {worst.differing:,} of {worst.size:,} values"
        return differing if worst.differing else "equal, but for their types"
    if verdict == "equivalent":
        cause = worst.basis if worst.basis in ("clipping", "saturation") else "rounding"
        return f"{subject} is off by up to {worst.max_error:.2g}, which {cause} explains"
    if worst.agrees or worst.allowance is None:
        return f"{subject} is off by up to {worst.max_error:.2g}"
    return f"{subject} is off by up to {worst.max_error:.2g}; rounding explains {worst.allowance:.2g}"


def share_of_spread(gap: Gap) -> str:
    if gap.error_to_spread is None:
        return "not zero, as the reference's is"
    return f"off by {percent(gap.error_to_spread)} of its spread"


# Where the outputs' errors do not tell the story.

INTERRUPTED = "the run was interrupted before a verdict"
DIFFERS_BESIDE_NOISE = "a part that no random number enters gives another result"
DEPENDS_ON_CALLS = "the answer to one input depends on the calls before it"
DEPENDS_ON_ROWS = "a row's answer depends on the other rows of its batch"
NOT_REPEATED = "the model does not repeat its own answer"
ONLY_RUNS_FUSED = "the model runs only because an optimizer removes a broken node"
ORIGINAL_IS_INVALID = "the original is invalid"
OPTIMIZER_FAILS = "the optimizer gives no model"
OUTPUTS_CHANGED = "the optimizer changes the outputs"


@statement
def crash(role: Role, how: str, loading: bool) -> str:
    return f"the {role} {how} {'while loading' if loading else 'on an input that it should accept'}"


def invalid(subjects: Collection[str]) -> str:
    return f"the {' and the '.join(subjects)} break{'s' if len(subjects) == 1 else ''} the ONNX specification"


def config_does_not_fit(path: Path) -> str:
    return f"{path} does not fit the model"


def fails_with(variation: str) -> str:
    return f"the model fails with {variation}"


def at_step(step: int, summary: str) -> str:
    return f"the sides part at step {step}: {summary}"


def no_verdict(description: str, reason: Reason) -> str:
    return f"on {description}, {REASONS[reason]}"


def lacks_outputs(names: Collection[str]) -> str:
    return f"the candidate lacks the output {quoted(names)}: pair it with --map, or name the others with --outputs"


def of_miss(output: str, bound: Requirement, value: float, is_as_written: bool) -> str:
    """Tell of a default bound that an output misses."""
    where = " as its float16 is written" if is_as_written else ""
    if not math.isfinite(value):
        return f'{bound.metric} of "{output}"{where} is no number'
    should = f"{_LIMITS[bound.operator]} {bound.bound:g}"
    return f'{bound.metric} of "{output}"{where} is {beside(value, bound.bound)}, and should be {should}'


def beside(value: float, bound: float, digits: int = 3) -> str:
    """Write a value with as many digits as tell it from its bound."""
    return next(
        (text for more in range(digits, 10) if float(text := f"{value:.{more}g}") != bound), f"{value:.{digits}g}"
    )


def too_few_samples(miss: str, value: float, bound: float, high: float, count: int) -> str:
    """Tell of a miss whose bound lies within its interval. That narrows with the root of the count."""
    if not count:
        return f"{miss}, as the samples hold too little to measure it on"
    factor = ((high - value) / (bound - value)) ** 2
    more = f"about {math.ceil(factor):,} times as many" if 1 < factor < _MANY_TIMES else "many more"
    return f"{miss}, but the samples are too few to be sure: {more} would settle it"


def alike_samples(output: str, ratio: float) -> str:
    error = (
        f'"{output}" is off by {percent(ratio)} of what varies between the samples'
        if ratio < math.inf
        else f'"{output}" does not vary'
    )
    return f"{error}, but they are too alike to tell: pass --inputs that differ more"


def correct_and_lossy(summary: str, accepting: Iterable[Requirement]) -> str:
    flags = " ".join(f"--require '{each}'" for each in accepting)
    return f"{summary}. The conversion is correct and lossy: {flags} accepts that"


def nothing_left(set_aside: list[SetAside]) -> str:
    reasons = listing(dict.fromkeys(REASONS[each.reason] for each in set_aside), last="or")
    return f"too few inputs gave a verdict, as {reasons}: pass --inputs like the real ones, or use --dim and --range"


def against_tolerance(gaps: list[Gap], tolerance: object) -> str:
    worst = max(gaps, key=lambda gap: (not gap.agrees, gap.max_error or 0))
    amount = worst.mismatch or f"is off by up to {worst.max_error or 0:.4g}"
    return f'output "{worst.name}" {amount}, {"within" if worst.agrees else "beyond"} {tolerance}'


def random_by_design(nodes: Nodes, is_one_sided: bool) -> str:
    reason = "its draws cannot be fixed (that takes opset 11, the main graph, and no Multinomial)"
    reason = "the other side cannot be given the same draws" if is_one_sided else reason
    advice = "No fault was found beside it. Make the noise an input of the model to settle the rest"
    return f"{listing(nodes)} draws random numbers, and {reason}. {advice}"


def not_finite(outputs: Iterable[str], is_nan: bool, node: "NodeName | None" = None, source: str | None = None) -> str:
    origin = f", born at {node}" if node else f', which comes from the input "{source}"' if source else ""
    return f"output {quoted(outputs)} holds {'a NaN' if is_nan else 'an infinity'}{origin}"


def agrees_with_itself(remark: str | None) -> str:
    return "the model agrees with itself" + (f", but {remark}" if remark else "")


def optimized(optimization: Optimization, skipped: list[str], outcome: str) -> str:
    if optimization.nodes_after is None:
        return f"no model was written: {outcome}"
    saved = optimization.nodes_before - optimization.nodes_after
    change = f"{-saved:,} more" if saved < 0 else f"{saved:,} saved"
    sizes = f"{optimization.nodes_before:,} nodes became {optimization.nodes_after:,} ({change})"
    passes = f"without {listing(skipped)}" if skipped else "with all its passes"
    return f"wrote {optimization.path}: {sizes}, by {optimization.tool} {passes}"

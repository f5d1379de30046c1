"""The accounts of what `--fix` and `--repro` wrote, or why they wrote nothing."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from onnxparity.findings import Role
from onnxparity.wording import count, listing, sentences

NEEDS_A_REFERENCE = "a repair takes a reference, as in `compare`. The findings say what to change"
REGION_IS_RANDOM = "the faulty region draws random numbers"
NOTHING_TO_WIDEN = "the candidate rounds no more than the reference, so no region can be widened"
NODES_DO_NOT_FIT = "the reference's nodes do not fit into the candidate"
DEFAULT_TARGET = "a sixth of its error"


def no_model(reason: object) -> str:
    return f"No model was written: {reason}."


def nothing_to_fix(can_widen: bool) -> str:
    return sentences(no_model("there is nothing to fix"), can_widen and "--atol or --rtol sets a budget.")


def cure_elsewhere(fixes: Collection[str]) -> str:
    return f"the cure is no edit to the candidate's graph, but: {'; '.join(fixes)}" if fixes else "no cure is known"


def still_fails(reason: str) -> str:
    return f"the repaired model still fails the comparison. {reason.rstrip('.')}"


def needs_all_wide(target: str) -> str:
    return f"it meets {target} only with all of it in float32, which is the reference"


def further_fault(nodes: Iterable[str]) -> str:
    return f"Further inputs showed a fault at {listing(nodes)}, which is repaired too."


def model_written(files: Iterable[Path], before: int, after: int, inputs: int) -> str:
    wrote = f"Wrote {listing(files)}: {count(after, 'node')}, where the candidate has {before:,}."
    return f"{wrote} Verified against the reference on {count(inputs, 'input')}, fresh ones among them."


def widened(target: str, wide: int, regions: int, by_channel: int) -> str:
    told = f"To meet {target}, it computes {wide:,} of its {count(regions, 'rounding region')} in float32."
    kept = by_channel and f"In {by_channel:,} of those the weights stay int8, with a scale for each channel."
    return sentences(told, kept)


def gain(before: float, after: float, narrow: float, unmet: int, fresh: int) -> str:
    told = f"The relative L2 error goes from {before:.2g} to {after:.2g}; {narrow:.0%} of weight bytes stay narrow."
    missed = unmet and f"On {unmet} of {fresh} generated inputs it misses that, short of a far larger model."
    return sentences(told, missed)


NO_FINDING = "No reproduction was written: there is no finding."
NO_RANDOM_WEIGHTS = "No reproduction was written: it takes the whole model, whose weights are not replaced."
NO_SCRIPT = "No reproduction was written: no script could be made that shows it."
TWO_BATCHES = "Both sides are one model, on the same rows in two different batches."


def reproduces(script: Path, finding: int | None, nodes: Mapping[Role, int], values: int) -> str:
    models = ", ".join(f"{role}.onnx: {count(number, 'node')}" for role, number in nodes.items())
    inputs = count(values, "input value")
    size = f"{models}; {inputs}" if nodes else f"{inputs}, on the sides themselves"
    return f"{script} reproduces {f'finding {finding}' if finding else 'it'} ({size})."


def not_reproduced(findings: list[int]) -> str:
    return f"There is none for finding {listing(findings)}." if findings else ""


def randomized(kept: list[str]) -> str:
    return f"Not random, and so still yours: {listing(kept, 20)}." if kept else "The weights and inputs are random."

"""The accounts of what `--fix` and `--repro` wrote, or why they wrote nothing."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from onnxparity.findings import Quality, Role
from onnxparity.report.quality import figures
from onnxparity.wording import count, listing, sentences

UNFINISHED = "the diagnosis did not finish"
NEEDS_A_REFERENCE = "a repair takes a reference, as in `compare`. The findings say what to change"
REGION_IS_RANDOM = "the faulty region draws random numbers"
NEEDS_FLOAT_NODES = "layers are widened with the reference's own nodes, so give a float32 ONNX export as the reference"
NOTHING_TO_WIDEN = "the candidate rounds no more than the reference, so no region can be widened"
NODES_DO_NOT_FIT = "the reference's nodes do not fit into the candidate"
DEFAULT_TARGET = "a sixth of its error"
_MOSTLY_WIDE = 0.1
"""With this share of bytes in int8, the weights are still three quarters as large as in float32."""


def no_model(reason: object) -> str:
    return f"No model was written: {reason}."


def nothing_to_fix(can_widen: bool) -> str:
    return sentences(no_model("there is nothing to fix"), can_widen and "--require, --atol or --rtol sets a target.")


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


def widened(target: str, wide: int, regions: int, by_channel: int, narrow: float) -> str:
    told = f"To meet {target}, it computes {wide:,} of its {count(regions, 'rounding region')} in float32."
    kept = by_channel and f"In {by_channel:,} of those the weights stay int8, with a scale for each channel."
    share = f"{narrow:.0%} of weight bytes stay narrow"
    is_mostly_wide = narrow < _MOSTLY_WIDE
    return sentences(told, kept, f"Only {share}, so it is hardly reduced any more." if is_mostly_wide else f"{share}.")


def gain(before: float, after: float, unmet: int, fresh: int) -> str:
    missed = unmet and f"On {unmet} of {fresh} generated inputs it misses that, short of a far larger model."
    return sentences(f"The relative L2 error goes from {before:.2g} to {after:.2g}.", missed)


def ranges_fitted(ranges: int, held_out: Quality | None) -> str:
    return f"It has {count(ranges, 'range')} fitted to your inputs. {on_unseen(held_out)}"


def on_unseen(held_out: Quality | None) -> str:
    if held_out is None:
        return "That took all of your inputs, so check it on others."
    return f"On the third of them that it was not fitted to: {figures(held_out)}."


def same_from_the_tool(is_quantized: bool, nodes: list[str]) -> str:
    # Unlike the function of that name, the method takes out the casts between two blocked nodes.
    converter = "OnnxModel.convert_float_to_float16", "node_block_list"
    tool, keyword = ("quantizer", "nodes_to_exclude") if is_quantized else converter
    return f"To get the same from ONNX Runtime's {tool}, pass {keyword}={nodes!r}."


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

"""What is worth knowing and fails nothing."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from onnxparity.findings import Role, Statement, Unfinished
from onnxparity.report.advice import UNSATURATE
from onnxparity.report.statement import NodeName, Nodes, say
from onnxparity.wording import count, listing, percent, quoted

# Inputs and outputs

SPARE_RECORDINGS = "There are more recorded outputs than inputs; the rest were not compared."
SERVER_IS_OPAQUE = "A server shows no inner values, so only its outputs were compared."


def no_pictures(files: Sequence[Path]) -> str:
    return f"Left out, as {'they are no pictures' if files[1:] else 'it is no picture'}: {listing(files)}."


def unmeasured(samples: int) -> str:
    return f"The quality leaves out {count(samples, 'sample')} that a side gave no comparable answer to."


def input_cast(name: str, given: str, wanted: str) -> str:
    return f'Input "{name}" was cast from {given} to {wanted}.'


def unpaired_outputs(names: Iterable[str], role: str) -> str:
    return f"Not compared: {quoted(names)}, which only the {role} gives. --map a=b pairs outputs."


def paired_by_position(kind: str, pairs: Mapping[str, str]) -> str:
    told = listing(f'"{name}" with "{own}"' for name, own in pairs.items())
    return f"Paired {kind}s by position, as their names differ: {told}."


def other_layout(kind: str, name: str, have: object, wanted: object) -> str:
    return f"The candidate's {kind} \"{name}\" is {have}, and the reference's {wanted}: it was rearranged to compare."


def same_draws(nodes: Sequence[NodeName]) -> str:
    return f"{listing(nodes)} {'are' if nodes[1:] else 'is'} random by design; every run was given the same draws."


def search_stopped(seconds: float) -> str:
    return f"The input search stopped at its budget of {seconds:g} s; --budget sets it."


def first_failing_sample(number: int) -> str:
    return f"The sides part on sample {number}; those before it agree."


def failing_sample(name: str) -> str:
    return f"This was seen on {name}. The samples with the largest error are compared first."


def input_not_saved(reason: Exception) -> str:
    return f"The input was not saved: {reason}. --save-input FILE chooses another place."


ACCEPTED_ONLY_IN_THE_SEARCH = "Not accepted: in the earlier report your samples passed, and now they fail."


def accepted_elsewhere(output: str) -> str:
    return f'The finding is not accepted: the accepted report did not have it so in "{output}".'


def accepted_has_grown(output: str, factor: float) -> str:
    growth = f"{factor:.3g} times what it was" if factor < float("inf") else "new"
    return f'The finding is not accepted: the error of "{output}" is {growth}.'


def accepted_metric_is_worse(metric: str, old: float, new: float | None) -> str:
    return (
        f"The finding is not accepted: {metric} was {old:.4g}, and is {'no number' if new is None else f'{new:.4g}'}."
    )


def errors_are_of(samples: int) -> str:
    return f"The errors are those of the first {count(samples, 'sample')}; the others were not run."


def unseen_findings(report: Path, number: int) -> str:
    return f"{report} has {count(number, 'finding')} that did not show in this run."


# Validity

_CURES = {
    "unsorted-nodes": "its nodes are out of order; sort them, as onnx_ir's graph.sort() does",
    "stale-inner-shape": "it declares a wrong shape for an inner value; clear graph.value_info",
    "stale-output-shape": "it declares a wrong size for an output; correct it, or leave it open",
}


def harmless_violations(role: Role, kinds: Iterable[str]) -> str:
    cures = ". And ".join(_CURES[kind] for kind in kinds)
    return f"The {role} breaks the ONNX specification, though its runtime takes it: {cures}."


def unknown_operators(operators: Iterable[str]) -> str:
    return f"The checker does not know {listing(operators)}; it checked the other nodes."


def unknown_pass(runtime: str, name: str, guesses: Iterable[str]) -> str:
    hint = "".join(f" Did you mean {guess}?" for guess in guesses)
    return f"{runtime} lists no pass {name}, and ignores names that it does not know.{hint}"


# Rounding and regions

ALLOWANCE_ASSUMED = "Rounding could not be measured on a graph, so about 1e-4 of each output's scale is allowed."


def not_traced(error: Exception) -> str:
    return f"The module's inner values could not be recorded: {error}."


def too_many_regions(most: int) -> str:
    return f"The comparison stopped after {most} regions that differ; there may be more."


def harmless_regions(nodes: Sequence[NodeName]) -> str:
    subject = f"{listing(nodes, 3)} {'differs' if len(nodes) == 1 else 'differ'}"
    return f"{subject} beyond rounding, but on this input that reaches no output."


def slight_saturation(shown: Statement) -> str:
    return f"{say(shown)} The outputs survive it; to be rid of it, {UNSATURATE}."


def stray_kernel(runtime: str, nodes: Sequence[NodeName], error: float, is_in_steps: bool, others: int) -> str:
    off = f"up to {error:.3g} steps of its grid" if is_in_steps else percent(error)
    more = f", and so {'are' if others > 1 else 'is'} {count(others, 'later result')}" * bool(others)
    return (
        f"As {runtime} runs it, the result of {listing(nodes, 3)} is off from plain arithmetic on the same inputs by "
        f"{off}{more}. The outputs survive it."
    )


def not_rounded(edits: Sequence[tuple[str, NodeName]]) -> str:
    told = listing((f'"{name}" of {node}' for name, node in edits), 3)
    return f"The files differ by more than rounding in {told}. On these inputs, the outputs do not show it."


def ranges_clip(tensors: Sequence[str]) -> str:
    return f"Calibrated too narrowly for these inputs: {quoted(tensors, 3)}. The outputs survive what is clipped."


def ranges_underused(shares: Mapping[str, float]) -> str:
    told = listing((f'"{name}" spans {percent(share)}' for name, share in shares.items()), 3)
    return f"Calibrated too widely for these inputs: {told} of its range. The outputs survive the coarse steps."


def harmless_tie(shown: Statement, is_given: bool) -> str:
    return say(shown) if is_given else f"On a generated input: {say(shown)}"


def inaccurate_operator(role: Role, nodes: Nodes, error: float, other_error: float) -> str:
    errors = f"against float64 it is off by {error:.2g}, and the other side by {other_error:.2g}"
    return f"The {role} computes {listing(nodes, 3)} far less accurately: {errors}. The outputs survive it."


def hidden_overflow(shown: Statement, fix: str) -> str:
    return f"Warning: {say(shown)} A CPU may hide that by computing in float32, and a GPU will not: {fix}."


def headroom(inputs: Iterable[str], node: "NodeName | None", peak: float, limit: float) -> str:
    told = f"Float16 does not bear {listing(inputs, 3)}, which the search tried."
    if not (node and peak):
        return told
    return f"{told} On your scale the largest value is {peak:.3g}, at {node}: {limit / peak:.3g} times below its limit."


# Sizes and batches

FIXED_DRAWS = "Batch independence was not checked, as the fixed draws would not move with their rows."
NO_BATCH_AXIS = "Batch independence was not checked, as no axis is named as a batch: --batch-axis names one."
NO_TWO_ROWS = "Batch independence was not checked: no batch of two different rows could be made."
MAYBE_A_BATCH = "Rows mix along the first axis. If that is a batch axis, --batch-axis makes this a finding."


def batch_fails(size: int, how: str) -> str:
    return f"Batch independence was not checked: a batch of {size} {how}."


def unbatched_outputs(names: Iterable[str]) -> str:
    return f"Not checked for batch independence, having no batch axis: {quoted(names)}."


def concurrent_requests_fail(error: Exception) -> str:
    return f"Requests sent at once failed, though each works alone: {error}."


def size_set_by_weight(variation: str, node: NodeName) -> str:
    return f"With {variation}, the model fails at {node}, where a weight's shape sets the size."


def some_sizes_fail(variation: str, node: "NodeName | None") -> str:
    return f"With {variation}, the model fails{f' at {node}' if node else ''}, though it works at other sizes."


def axes_are_tied(axis: str) -> str:
    return f'The axis "{axis}" works only at the size of other axes, which the model names differently.'


# dump, optimize and sweep

FIRST_SAMPLE_DUMPED = "The inputs hold several samples; this is the first."
NO_PASS_IS_GUILTY = "It fails even with every pass that has a name left out."


def dumped_fused(node: NodeName, error: Exception) -> str:
    return f"{node} cannot run on its own ({error}), so its value comes from the optimized model."


def loop_cut_short(node: NodeName, most: int) -> str:
    return f"Inside {node}, only the first {most} passes are dumped."


def ran_on_reference(error: Exception) -> str:
    return f"ONNX Runtime does not run the original ({error}), so both models ran on @reference."


def passing_death(ending: str) -> str:
    return f"A worker ended ({ending}). The same call went through in a new one, so that is no finding."


def weights_file(path: Path) -> str:
    return f"Its weights are in {path}."


def resumed(number: int, unit: str) -> str:
    return f"{count(number, unit)} came from an earlier run."


def judged_again(number: int, unit: str) -> str:
    return f"{count(number, unit)} of an earlier run could not be taken over, and had to be judged again."


def ungrouped(findings: int, groups: int) -> str:
    return f"{count(findings, 'finding')} fell outside the first {groups} groups."


def unfinished(why: Unfinished) -> str:
    if why == "interrupted":
        return "Unfinished: the run was interrupted, and this is what was known by then."
    return "Unfinished: the diagnosis ran out of time, and this is what was known by then. --diagnosis-time gives more."

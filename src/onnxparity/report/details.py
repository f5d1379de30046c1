"""The lines under a finding's summary. Those that name a side are statements, as `check` has other words for it."""

from collections.abc import Iterable, Mapping, Sequence

from onnxparity.errors import RunError
from onnxparity.findings import Role, Statement
from onnxparity.report.statement import NodeName, Text, say, statement
from onnxparity.wording import count, listing, percent, quoted


@statement
def failure(role: str, how: str, loading: bool, message: str) -> str:
    return f"the {role} {how}{' while loading' * loading}: {message}"


def failure_of(role: str, error: RunError) -> Statement:
    return failure(role, error.how, error.loading, str(error))


@statement
def region_fails(failure: Text) -> str:
    return f"On the same input, {failure}."


@statement
def fails_alone(failure: Text) -> str:
    return f"Alone, {failure}."


@statement
def region_mismatch(role: Role, mismatch: str) -> str:
    return f"On the same input, the {role}'s result {mismatch}."


@statement
def region_error(
    role: Role, differing: int, size: int, largest: float | None, where: str | None, law: Text | None
) -> str:
    remarks = [f"{differing:,} of {size:,} values differ", largest and f"by up to {largest:.2g}", where]
    told = ", ".join(str(remark) for remark in remarks if remark)
    return f"On the same input, {told}." + (f" The {role}'s result {law}." if law else "")


@statement
def wrong_shape(role: Role, specified: Sequence[object]) -> str:
    return f"The specification gives the shape {specified}, so the {role} is wrong."


@statement
def stood_in(runtime: str | None, role: Role) -> str:
    return f"{runtime} agrees with the {role}, and stood in for it."


@statement
def where_they_part(summary: Text) -> str:
    return f"Where the models part: {summary}"


def fails_with(variation: str, error: RunError) -> str:
    return f"With {variation}, {say(failure_of('model', error))}."


def runtime_message(error: RunError) -> str:
    return f"The runtime's message: {error}."


def in_functions(names: Iterable[str]) -> str:
    return f"Inside the local function {quoted(names)}."


def in_body(place: str) -> str:
    return f"Inside {place}."


def other_readers(number: int) -> str:
    return f"The same change also reaches {count(number, 'other node')}."


def later_regions(number: int) -> str:
    return f"The same holds for {count(number, 'later region')}."


def times_correct_rounding(growth: float) -> str:
    # From here on the figure says only that correct rounding leaves next to nothing.
    amount = f"{growth:,.1f} times" if growth < 1000 else "far more than"
    return f"On the same input, that makes the error here {amount} what correct rounding leaves."


def ranges_fitted(others: int, samples: int, left: float) -> str:
    which = f"that range and {count(others, 'other')}" if others else "that range"
    return f"With {which} fitted to {count(samples, 'input')}, {1 - left:.0%} of the error goes away."


def mask_sets_range(fill: float) -> str:
    return f"A mask's fill value of {fill:.3g} sets the range."


def concat_sets_range(node: NodeName, tensor: str) -> str:
    return f'{node} gives "{tensor}" one scale with operands that are far larger.'


def outlier_sets_range(largest: float, usual: float) -> str:
    return f"An outlier of {largest:.3g} sets the range, while 99% of the values are within {usual:.2g}."


def grids_unrounded(others: int, outputs: Iterable[str]) -> str:
    grids = f"that grid and {others:,} like it" if others else "that grid"
    return f"Without the rounding to {grids}, most of the error in {quoted(outputs)} goes away."


def activations_unrounded(outputs: Iterable[str]) -> str:
    return f"With no activation rounded, most of the error in {quoted(outputs)} goes."


def region_held(share: float) -> str:
    return f"With the same result on both sides here, {share:.0%} of the error goes."


def against_float64(errors: Mapping[Role, float]) -> str:
    told = listing(f"the {role} by {amount:.2g}" for role, amount in errors.items())
    return f"Against float64, this region is off in {told}."


def rows_agree_alone(other: Role) -> str:
    return f"One row at a time, it agrees with the {other}."


REGION_UNCLIPPED = "Without that clipping, the region agrees."
ACTIVATIONS_UNCLIPPED = "With no activation clipped or rounded, most of the error goes away."
SERVER_MERGES = "The server merges requests, so one caller's data reaches another's answer."
COMPARED_TRIMMED = "Trimming the node's unused outputs makes the model valid, so it was compared that way."
HIDDEN_ON_A_CPU = (
    "ONNX Runtime and OpenVINO hide this on an x86 CPU, where they compute float16 nodes in float32. A runtime that "
    "computes in float16, as on a GPU, shows it. --float16 as-run leaves this test out."
)


def unrounded_nodes_cure(nodes: int) -> str:
    results = "result of this node" if nodes == 1 else f"results of these {nodes} nodes"
    return f"With the {results} in float32, the error goes."


AGREES_THOUGH_INVALID = "Run in spite of that, the sides agree on this input."


def off_though_invalid(output: str, share: float) -> str:
    return f'Run in spite of that, "{output}" is off by {percent(share)} of its spread on this input.'


def fresh_exports_differ(settings: Iterable[str]) -> str:
    return f"A fresh export differs too, with {listing(f'({each})' for each in settings)}."


CURED_BY_A_KNOWN_FIX = "The fix makes the sides agree on this sample. `compare` on it gives the figures."


def cost_of_fusing(output: str, as_run: float, unfused: float) -> str:
    plain = f"by {percent(unfused)} with optimizations off"
    return f'"{output}" is off by {percent(as_run)} of its spread as it runs, and {plain}.'

"""Comparing an invalid model: where the checker stops, and where the model departs from the other side."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from onnxparity.causes.diagnose import diagnose
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.invalid_model import of_violation, site_of
from onnxparity.causes.problem import Diagnosis
from onnxparity.errors import UsageError
from onnxparity.findings import ROLES, Role, Verdict
from onnxparity.graph import Node
from onnxparity.graph.edit import without_unused_outputs
from onnxparity.graph.validity import Violation, is_wired, unknown_operators, violation_in_graph
from onnxparity.policy import FLOAT_CEILING
from onnxparity.repair.fixes import GraphFix
from onnxparity.report import headlines
from onnxparity.report.statement import Text, statement
from onnxparity.sides.side import GraphRun, OnnxSide
from onnxparity.sides.trial import Trial
from onnxparity.wording import listing, percent

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


def violations_of(trial: Trial, notes: list[str]) -> dict[Role, Violation]:
    """Find what stops a comparison. A harmless violation, in a file that its runtime takes, only gets a note."""
    found = {}
    for run in trial.graph_runs:
        violation = run.side.violation()
        if violation and violation.harmless and run.failure is None:
            notes.append(harmless_violations(run.role, violation.harmless))
            violation = None
        if violation := violation or unknown_operator(run, notes):
            found[run.role] = violation
    return found


def unknown_operator(run: GraphRun, notes: list[str]) -> Violation | None:
    """Find an operator that neither the checker nor the side's runtime knows."""
    unknown, failure = unknown_operators(run.side.graph), run.failure
    for node in unknown:
        if failure and failure.loading and node.op_type in str(failure):
            if node.domain in _STANDARD_DOMAINS:
                opset = run.side.graph.opsets.get(node.domain)
                return Violation(no_such_operator(opset, node.op_type), (Node(node),))
            raise UsageError(
                f"{run.side.name}: the runtime has no operator {node.domain}:{node.op_type}. "
                "If it comes from a library of custom operators, load that with @ort:library=PATH"
            )
    if unknown:
        notes.append(_unchecked(sorted({node.op_type for node in unknown})))
    return None


def diagnose_invalid(
    verdict: Verdict, trial: Trial, violations: dict[Role, Violation], *, can_compare: bool
) -> Diagnosis:
    """Explain each violation, and compare the sides in spite of them if they can be run."""
    invalid = {role: of_violation(role, violation) for role, violation in reversed(violations.items())}
    diagnosis = Diagnosis(verdict, list(invalid.values()), headline=headlines.invalid(violations), trial=trial)
    sides = {run.role: run.side for run in trial.graph_runs if run.role in violations}
    if not can_compare or not all(is_wired(side.model.skeleton, side.graph) for side in sides.values()):
        return diagnosis
    with suppress(UsageError):
        for role, side in sides.items():
            trial = trial.with_side(role, _mended(side, role, invalid[role]))
        for run in trial.graph_runs:
            if run.role in violations:
                invalid[run.role].site = site_of(violations[run.role], run)
        _add_differences(diagnosis, diagnose(trial))
    return diagnosis


def _mended(side: OnnxSide, role: Role, invalid: Explanation) -> OnnxSide:
    """Give the side its best chance to run: as a graph without declared inner shapes or spare outputs."""
    trim = partial(without_unused_outputs, labels=list(invalid.labels))
    trimmed, invalid.fixes = trim(side.graph), [GraphFix(role, trim)]
    if len(trimmed.producer) < len(side.graph.producer) and violation_in_graph(trimmed) is None:
        invalid.details.append(COMPARED_TRIMMED)
    return side.with_graph(trimmed)


def _add_differences(diagnosis: Diagnosis, compared: Diagnosis) -> None:
    diagnosis.outputs, diagnosis.replay, diagnosis.notes = compared.outputs, compared.replay, compared.notes
    invalid = diagnosis.explanations[0]
    # One input's verdict leaves a quantized output's ceiling to all the samples together, which are not run.
    worst = max(compared.outputs, key=lambda gap: gap.error_to_spread or 0, default=None)
    if compared.agrees and worst and (worst.error_to_spread or 0) > FLOAT_CEILING:
        invalid.details.append(off_though_invalid(worst.name, worst.error_to_spread or 0))
    elif compared.agrees:
        invalid.details.append(AGREES_THOUGH_INVALID)
    stop = invalid.labels
    for found in compared.explanations:
        # The checker stops where a wrong shape first hurts, which may be well after the rewrite that made it.
        is_misshapen = found.gap is None or (found.gap.max_error is None and not found.gap.non_finite)
        is_the_rewrite = not stop.isdisjoint(found.labels) or (is_misshapen and invalid.advice is None)
        if is_the_rewrite and found.cause in ("graph-rewrite", "weights-differ", "unexplained"):
            _merge(invalid, found)
        else:
            diagnosis.explanations.append(found)


def _merge(invalid: Explanation, departure: Explanation) -> None:
    invalid.nodes = {role: [*departure.nodes.get(role, ()), *invalid.nodes.get(role, ())] for role in ROLES}
    if departure.cause != "unexplained" and invalid.advice is None:
        invalid.details += [where_they_part(departure.evidence), *departure.details]
    invalid.advice, invalid.gap, invalid.picture = departure.advice, departure.gap, departure.picture
    invalid.site = departure.site or invalid.site
    invalid.fixes += departure.fixes


# What the report says

COMPARED_TRIMMED = "Trimming the node's unused outputs makes the model valid, so it was compared that way."
AGREES_THOUGH_INVALID = "Run in spite of that, the sides agree on this input."
_ADVICE = {
    "unsorted-nodes": "its nodes are out of order; sort them, as onnx_ir's graph.sort() does",
    "flat-signal": "an STFT takes a signal without its last axis of 1; add that with an Unsqueeze",
    "stale-inner-shape": "it declares a wrong shape for an inner value; clear graph.value_info",
    "stale-output-shape": "it declares a wrong size for an output; correct it, or leave it open",
}


@statement
def where_they_part(summary: Text) -> str:
    return f"Where the models part: {summary}"


def off_though_invalid(output: str, share: float) -> str:
    return f'Run in spite of that, "{output}" is off by {percent(share)} of its spread on this input.'


def harmless_violations(role: Role, kinds: Iterable[str]) -> str:
    advice = ". And ".join(_ADVICE[kind] for kind in kinds)
    return f"The {role} breaks the ONNX specification, though its runtime takes it: {advice}."


@statement
def no_such_operator(opset: int | None, op: str) -> str:
    return f"opset {opset} has no operator {op}"


def _unchecked(operators: Iterable[str]) -> str:
    return f"The checker does not know {listing(operators)}; it checked the other nodes."

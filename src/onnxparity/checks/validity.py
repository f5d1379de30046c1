"""Comparing an invalid model: where the checker stops, and where the model departs from the other side."""

from contextlib import suppress
from functools import partial

from onnxparity.causes.diagnose import diagnose
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.invalid_model import of_violation, site_of, unknown_operator
from onnxparity.causes.problem import Diagnosis
from onnxparity.errors import UsageError
from onnxparity.findings import ROLES, Role, Verdict
from onnxparity.graph.edit import without_unused_outputs
from onnxparity.graph.validity import Violation, is_wired, violation_in_graph
from onnxparity.policy import FLOAT_CEILING
from onnxparity.repair.cures import GraphCure
from onnxparity.report import details, headlines, note
from onnxparity.sides.side import OnnxSide
from onnxparity.trial import Trial


def violations_of(trial: Trial, notes: list[str]) -> dict[Role, Violation]:
    """Find what stops a comparison. A harmless violation, in a file that its runtime takes, only gets a note."""
    found = {}
    for run in trial.graph_runs:
        violation = run.side.violation()
        if violation and violation.harmless and run.failure is None:
            notes.append(note.harmless_violations(run.role, violation.harmless))
            violation = None
        if violation := violation or unknown_operator(run, notes):
            found[run.role] = violation
    return found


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
    trimmed, invalid.cures = trim(side.graph), [GraphCure(role, trim)]
    if len(trimmed.producer) < len(side.graph.producer) and violation_in_graph(trimmed) is None:
        invalid.details.append(details.COMPARED_TRIMMED)
    return side.with_graph(trimmed)


def _add_differences(diagnosis: Diagnosis, compared: Diagnosis) -> None:
    diagnosis.outputs, diagnosis.replayed, diagnosis.notes = compared.outputs, compared.replayed, compared.notes
    invalid = diagnosis.explanations[0]
    # One input's verdict leaves a quantized output's ceiling to all the samples together, which are not run.
    worst = max(compared.outputs, key=lambda gap: gap.error_to_spread or 0, default=None)
    if compared.agrees and worst and (worst.error_to_spread or 0) > FLOAT_CEILING:
        invalid.details.append(details.off_though_invalid(worst.name, worst.error_to_spread or 0))
    elif compared.agrees:
        invalid.details.append(details.AGREES_THOUGH_INVALID)
    stop = invalid.labels
    for found in compared.explanations:
        # The checker stops where a wrong shape first hurts, which may be well after the rewrite that made it.
        is_misshapen = found.gap is None or (found.gap.max_error is None and not found.gap.non_finite)
        is_the_rewrite = not stop.isdisjoint(found.labels) or (is_misshapen and invalid.fix is None)
        if is_the_rewrite and found.cause in ("graph-rewrite", "weights-differ", "unexplained"):
            _merge(invalid, found)
        else:
            diagnosis.explanations.append(found)


def _merge(invalid: Explanation, departure: Explanation) -> None:
    invalid.nodes = {role: [*departure.nodes.get(role, ()), *invalid.nodes.get(role, ())] for role in ROLES}
    if departure.cause != "unexplained" and invalid.fix is None:
        invalid.details += [details.where_they_part(departure.evidence), *departure.details]
    invalid.fix, invalid.gap, invalid.picture = departure.fix, departure.gap, departure.picture
    invalid.site = departure.site or invalid.site
    invalid.cures += departure.cures

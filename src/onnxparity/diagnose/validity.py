"""An invalid model: where the checker stops, and where the model departs from the other side."""

from contextlib import suppress

from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.trial import diagnose
from onnxparity.errors import UsageError
from onnxparity.explain.finding import finding_at
from onnxparity.findings import Finding, Role
from onnxparity.graph.edit import without_unused_outputs
from onnxparity.graph.node import Node
from onnxparity.graph.validity import Violation, is_wired, unknown_operators, violation_in, violation_in_graph
from onnxparity.sides.base import Side
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.trial.run import Run
from onnxparity.trial.trial import Trial
from onnxparity.wording import listing

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


def violation_of(side: Side) -> Violation | None:
    return violation_in(side.model.skeleton) if isinstance(side, OnnxSide) else None


def unknown_operator_violation(run: Run, notes: list[str]) -> Violation | None:
    """An operator that the checker does not know is fine as long as the side's runtime knows it."""
    if not isinstance(run.side, OnnxSide) or not (unknown := unknown_operators(run.side.graph)):
        return None
    failure = run.failure
    for node in unknown:
        if failure and failure.loading and node.op_type in str(failure):
            if node.domain in _STANDARD_DOMAINS:
                return Violation(
                    f"opset {run.side.graph.opsets.get(node.domain)} has no operator {node.op_type}", (Node(node),)
                )
            raise UsageError(
                f"{run.side.name}: the runtime has no operator {node.domain}:{node.op_type}. "
                "If it comes from a library of custom operators, load that with @ort:library=PATH"
            )
    note = (
        f"The checker does not know {listing(sorted({node.op_type for node in unknown}))}; it checked the other nodes."
    )
    if note not in notes:
        notes.append(note)
    return None


def invalid_finding(role: Role, violation: Violation) -> Finding:
    place = f" at {listing(violation.nodes)}" if violation.nodes else ""
    finding = finding_at("invalid-model", f"The checker stops{place}: {violation.message}.", {role: violation.nodes})
    finding.at_fault = role
    return finding


def diagnose_invalid(trial: Trial | None, violations: dict[Role, Violation]) -> Diagnosis:
    subjects = " and the ".join(violations)
    diagnosis = Diagnosis(
        "invalid", headline=f"the {subjects} break{'s' * (len(violations) == 1)} the ONNX specification"
    )
    diagnosis.findings = [invalid_finding(role, violation) for role, violation in reversed(violations.items())]
    if trial is None:
        return diagnosis
    runnable = trial
    for run in trial.graph_runs:
        if run.role in violations:
            if not is_wired(run.side.model.skeleton, run.side.graph):
                return diagnosis
            runnable = runnable.with_side(
                run.role, _mended(run.side, violations[run.role], diagnosis.findings, run.role)
            )
    with suppress(UsageError):
        _add_differences(diagnosis, diagnose(runnable))
    return diagnosis


def _mended(side: OnnxSide, violation: Violation, findings: list[Finding], role: Role) -> OnnxSide:
    """The side as a graph that has its best chance to run: without declared inner shapes or spare outputs."""
    trimmed = without_unused_outputs(side.graph, [node.label for node in violation.nodes])
    if len(trimmed.producer) < len(side.graph.producer) and violation_in_graph(trimmed) is None:
        finding = next(finding for finding in findings if finding.at_fault == role)
        finding.details.append("Trimming the node's unused outputs makes the model valid, so it was compared that way.")
    return side.with_graph(trimmed)


def _add_differences(diagnosis: Diagnosis, compared: Diagnosis) -> None:
    diagnosis.outputs, diagnosis.regions_agreeing = compared.outputs, compared.regions_agreeing
    diagnosis.notes += compared.notes
    invalid = diagnosis.findings[0]
    if compared.agrees:
        invalid.details.append("Run in spite of that, the sides agree on this input.")
    stop = set(invalid.candidate_nodes + invalid.reference_nodes)
    for finding in compared.findings:
        # The checker stops where a wrong shape first hurts, which may be well after the rewrite that made it.
        misshapen = finding.gap is None or (finding.gap.max_error is None and "NaN" not in (finding.gap.mismatch or ""))
        is_at_the_stop = not stop.isdisjoint(finding.candidate_nodes + finding.reference_nodes)
        is_the_rewrite = is_at_the_stop or (misshapen and invalid.fix is None)
        if is_the_rewrite and finding.cause in ("graph-rewrite", "weights-differ", "unexplained"):
            _merge(invalid, finding)
        else:
            diagnosis.findings.append(finding)


def _merge(invalid: Finding, departure: Finding) -> None:
    for role in ("reference", "candidate"):
        nodes = dict(zip(getattr(departure, f"{role}_nodes"), getattr(departure, f"{role}_ops"), strict=True))
        nodes |= zip(getattr(invalid, f"{role}_nodes"), getattr(invalid, f"{role}_ops"), strict=True)
        setattr(invalid, f"{role}_nodes", list(nodes))
        setattr(invalid, f"{role}_ops", list(nodes.values()))
    if departure.cause != "unexplained" and invalid.fix is None:
        invalid.details += [f"Where the models part: {departure.summary}", *departure.details]
    invalid.fix, invalid.gap = departure.fix, departure.gap

"""An invalid model: where the checker stops, and where the model departs from the other side."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from onnxparity.causes.finding import finding_at
from onnxparity.causes.located import Located, Site, located
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.trial import diagnose
from onnxparity.errors import UsageError
from onnxparity.findings import Role
from onnxparity.graph.edit import without_unused_outputs
from onnxparity.graph.node import Node
from onnxparity.graph.serialize import type_with_free_sizes
from onnxparity.graph.validity import Harmless, Violation, is_wired, unknown_operators, violation_in_graph
from onnxparity.localize.region import Fragment
from onnxparity.repair.cures import GraphCure
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.run import GraphRun, Run
from onnxparity.sides.trace import Tensors
from onnxparity.trial import Trial
from onnxparity.wording import listing

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


_CURES: dict[Harmless, str] = {
    "unsorted-nodes": "its nodes are out of order; sort them, as onnx_ir's graph.sort() does",
    "stale-inner-shape": "it declares a wrong shape for an inner value; clear graph.value_info",
    "stale-output-shape": "it declares a wrong size for an output; correct it, or leave it open",
}


def violations_of(trial: Trial, notes: list[str]) -> dict[Role, Violation]:
    """What stops a comparison. A harmless violation, in a file that its runtime takes, only gets a note."""
    found = {}
    for run in trial.graph_runs:
        violation = run.side.violation()
        if violation and violation.harmless and run.failure is None:
            cures = ". And ".join(_CURES[kind] for kind in violation.harmless)
            notes.append(f"The {run.role} breaks the ONNX specification, though its runtime takes it: {cures}.")
            violation = None
        if violation := violation or unknown_operator_violation(run, notes):
            found[run.role] = violation
    return found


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


def invalid_finding(role: Role, violation: Violation) -> Located:
    place = f" at {listing(violation.nodes)}" if violation.nodes else ""
    finding = finding_at("invalid-model", f"The checker stops{place}: {violation.message}.", {role: violation.nodes})
    finding.at_fault = role
    return finding


def site_of(violation: Violation, run: GraphRun) -> Site | None:
    """The nodes as the file has them, on the values that `run` gives them, which may be a mended copy's."""
    graph, values = run.side.model.graph, run.glance.values
    outputs = [
        name
        for node in violation.nodes
        for name in node.outputs[:1]
        if name in graph.producer and name in Tensors(values)
    ]
    piece = replace(
        graph.cut(outputs, Tensors(values)), declared={name: type_with_free_sizes(values[name]) for name in outputs}
    )
    return Site.of(Fragment(run, piece, values), {run.role: run.engine}) if outputs else None


def diagnose_invalid(trial: Trial | None, violations: dict[Role, Violation]) -> Diagnosis:
    subjects = " and the ".join(violations)
    diagnosis = Diagnosis(
        "invalid", headline=f"the {subjects} break{'s' * (len(violations) == 1)} the ONNX specification"
    )
    invalid = {role: invalid_finding(role, violation) for role, violation in reversed(violations.items())}
    diagnosis.findings += invalid.values()
    if trial is None:
        return diagnosis
    runnable = trial
    for run in trial.graph_runs:
        if run.role in violations:
            if not is_wired(run.side.model.skeleton, run.side.graph):
                return diagnosis
            runnable = runnable.with_side(run.role, _mended(run.side, violations[run.role], invalid[run.role]))
    with suppress(UsageError):
        for run in runnable.graph_runs:
            if run.role in violations:
                invalid[run.role].site = site_of(violations[run.role], run)
        _add_differences(diagnosis, next(iter(invalid.values())), diagnose(runnable))
    return diagnosis


def _mended(side: OnnxSide, violation: Violation, finding: Located) -> OnnxSide:
    """The side as a graph that has its best chance to run: without declared inner shapes or spare outputs."""
    trim = partial(without_unused_outputs, labels=[node.label for node in violation.nodes])
    trimmed = trim(side.graph)
    finding.cures = [GraphCure(finding.at_fault, trim)] if finding.at_fault != "unknown" else []
    if len(trimmed.producer) < len(side.graph.producer) and violation_in_graph(trimmed) is None:
        finding.details.append("Trimming the node's unused outputs makes the model valid, so it was compared that way.")
    return side.with_graph(trimmed)


def _add_differences(diagnosis: Diagnosis, invalid: Located, compared: Diagnosis) -> None:
    diagnosis.outputs, diagnosis.replayed = compared.outputs, compared.replayed
    diagnosis.notes += compared.notes
    if compared.agrees:
        invalid.details.append("Run in spite of that, the sides agree on this input.")
    stop = set(invalid.candidate_nodes + invalid.reference_nodes)
    for finding in compared.findings:
        # The checker stops where a wrong shape first hurts, which may be well after the rewrite that made it.
        misshapen = finding.gap is None or (finding.gap.max_error is None and "NaN" not in (finding.gap.mismatch or ""))
        is_at_the_stop = not stop.isdisjoint(finding.candidate_nodes + finding.reference_nodes)
        is_the_rewrite = is_at_the_stop or (misshapen and invalid.fix is None)
        if is_the_rewrite and finding.cause in ("graph-rewrite", "weights-differ", "unexplained"):
            _merge(invalid, located(finding))
        else:
            diagnosis.findings.append(finding)


def _merge(invalid: Located, departure: Located) -> None:
    for role in ("reference", "candidate"):
        nodes = dict(zip(getattr(departure, f"{role}_nodes"), getattr(departure, f"{role}_ops"), strict=True))
        nodes |= zip(getattr(invalid, f"{role}_nodes"), getattr(invalid, f"{role}_ops"), strict=True)
        setattr(invalid, f"{role}_nodes", list(nodes))
        setattr(invalid, f"{role}_ops", list(nodes.values()))
    if departure.cause != "unexplained" and invalid.fix is None:
        invalid.details += [f"Where the models part: {departure.summary}", *departure.details]
    invalid.fix, invalid.gap, invalid.picture = departure.fix, departure.gap, departure.picture
    invalid.site = departure.site or invalid.site
    invalid.cures += departure.cures

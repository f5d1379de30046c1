"""A difference from a side that shows no inner values, such as a server or a recording of outputs."""

from onnxparity.causes.finding import finding_at
from onnxparity.causes.located import located
from onnxparity.diagnose.diagnosis import Diagnose
from onnxparity.findings import Finding
from onnxparity.localize.naming import FEW_NODES
from onnxparity.noise.model import NoiseModel
from onnxparity.sides.run import GraphRun
from onnxparity.sides.stand_ins import on_another_runtime
from onnxparity.trial import Trial


def unplaced(trial: Trial, noise: NoiseModel, diagnose: Diagnose) -> list[Finding]:
    base, blind = noise.base, noise.subject
    if not isinstance(base, GraphRun):
        return [Finding("unexplained", "Neither side has a graph to look into, so the place is unknown.")]
    # If another runtime gives what the blind side gave, its inner values can stand in.
    stand_in = trial.with_side(blind.role, on_another_runtime(base.side), like=base)
    witness = stand_in.other(base)
    if witness.failure is None and noise.declared().centred_on(blind.outputs).is_cured(base.outputs, witness.outputs):
        findings = diagnose(stand_in).findings
        for finding in findings:
            located(finding).cures.clear()  # they are for the stand-in
            finding.details.append(f"{witness.side.version()} agrees with the {blind.role}, and stood in for it.")
        if findings:
            return findings
    nodes = base.graph.nodes if len(base.graph.nodes) <= FEW_NODES else ()
    summary = f"The {blind.role} shows no inner values, so the difference cannot be placed{' further' * bool(nodes)}."
    return [finding_at("unexplained", summary, {base.role: nodes})]

"""Diagnoses within a diagnosis: of the subgraphs of two control-flow nodes."""

from dataclasses import replace

from onnxparity.causes import optimization
from onnxparity.causes.located import located
from onnxparity.diagnose.diagnosis import Diagnose
from onnxparity.findings import Finding
from onnxparity.localize.inside import inner_trials
from onnxparity.localize.region import Fragment
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.model import NoiseModel
from onnxparity.sides.onnx_side import Engine
from onnxparity.sides.run import GraphRun
from onnxparity.trial import Trial


def first_finding_inside(
    reference: tuple[Fragment, Engine], candidate: tuple[Fragment, Engine], outer: Trial, diagnose: Diagnose
) -> Finding | None:
    for place, trial in inner_trials(reference, candidate, given=outer.given):
        if all(run.failure for run in trial.runs):
            return None
        if findings := diagnose(trial).findings:
            findings[0].details.append(f"Inside {place}.")
            return findings[0]
    return None


def optimizer_faults(
    trial: Trial, run: GraphRun, noise: NoiseModel | Allowance, diagnose: Diagnose, *, only_placed: bool = False
) -> list[Finding]:
    """`only_placed` leaves out a finding that no small window of the graph confirms."""
    allowances = [lambda: noise] if isinstance(noise, Allowance) else [noise.declared, noise.of_both]
    findings: list[Finding] = []
    for finding, part in optimization.explain(run, *allowances):
        if only_placed and not part:
            continue
        inner = None
        if part:
            plain, optimized = (part, run.engine.unoptimized()), (part, run.engine)
            ours, theirs = (plain, optimized) if run.role == "candidate" else (optimized, plain)
            inner = first_finding_inside(ours, theirs, trial, diagnose)
        findings.append(
            replace(located(inner), fix=finding.fix, passes=finding.passes, cures=finding.cures) if inner else finding
        )
    return findings

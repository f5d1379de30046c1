"""`--fix`: the candidate with its faulty regions repaired, written only once it has passed the comparison."""

from pathlib import Path

from onnxparity import progress
from onnxparity.causes.located import located
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.findings import Finding, Fix, Written
from onnxparity.graph.draws import has_fixed_draws
from onnxparity.graph.edit import applied
from onnxparity.graph.load import Model
from onnxparity.graph.model import Graph
from onnxparity.graph.saving import write_model
from onnxparity.limits import MAX_REPAIRS
from onnxparity.pipeline import Comparison
from onnxparity.quality.ranking import can_rank, reduced_kind
from onnxparity.quality.rescue import WORTH_CUTTING, Rescue
from onnxparity.repair.cures import record_verification, with_graph
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.trial import Trial
from onnxparity.verdict.experiments import Experiments
from onnxparity.wording import count, listing, sentences


class _NoFixError(Exception):
    pass


def write_fix(comparison: Comparison, diagnosis: Diagnosis, path: Path) -> Written:
    candidate = comparison.samples.as_given.candidate
    if diagnosis.agrees and (comparison.plan.tolerance or comparison.tally.worst_l2() <= WORTH_CUTTING):
        can_widen = bool(reduced_kind(comparison.samples.pair)) and not comparison.plan.tolerance
        return Written(
            sentences("No model was written: there is nothing to fix.", can_widen and "--atol or --rtol sets a budget.")
        )
    if not isinstance(candidate, OnnxSide):
        return Written(f"No model was written: {_cure_elsewhere(diagnosis.findings)}.")
    fixer = _Fixer(comparison)
    try:
        model, tried = fixer.fixed(diagnosis)
    except _NoFixError as error:
        return Written(f"No model was written: {error}.")
    files = write_model(model, path, external=len(candidate.files) > 1)
    for finding in diagnosis.findings:
        if finding.fix is None or not located(finding).edits:
            finding.fix = Fix(fixer.advice)
    record_verification(diagnosis.findings, passed=True)
    before, after = (len(each.graph.nodes) for each in (candidate.model, model))
    told = sentences(
        f"Wrote {listing(files)}: {count(after, 'node')}, where the candidate has {before:,}.",
        f"Verified against the reference on {count(tried, 'input')}, fresh ones among them.",
        *fixer.remarks,
    )
    return Written(told, str(path))


def _cure_elsewhere(findings: list[Finding]) -> str:
    advice = list(dict.fromkeys(finding.fix.summary for finding in findings if finding.fix))
    return f"the cure is no edit to the candidate's graph, but: {'; '.join(advice)}" if advice else "no cure is known"


class _Fixer:
    def __init__(self, comparison: Comparison) -> None:
        self._original = comparison
        self._failed: list[Trial] = []
        self.advice = "use the model that was written"
        self.remarks: list[str] = []

    def fixed(self, diagnosis: Diagnosis) -> tuple[Model, int]:
        """The model, and the number of inputs that it agrees on. Fresh ones may show a further fault to repair."""
        comparison, plan, seed = self._original, self._original.plan, self._original.samples.request.seed
        findings = diagnosis.findings
        search = {"search": "quick", "budget": None} if plan.search == "none" or plan.budget == 0 else {}
        for _ in range(MAX_REPAIRS):
            trial = diagnosis.trial or comparison.first
            assert trial
            self._failed += [trial] * comparison.samples.is_new(trial)
            graph = self._repaired(comparison, trial, diagnosis)
            if has_fixed_draws(graph):
                raise _NoFixError("the faulty region draws random numbers")
            progress.say("verifying the repaired model")
            pair = with_graph(
                comparison.samples.as_given, "candidate", graph, is_invalid=diagnosis.verdict == "invalid"
            )
            tried = 0
            for each in (seed, seed + 1):  # the user's own comparison, and one on fresh inputs
                comparison = self._original.of(pair, each, **search)
                if not (diagnosis := comparison.run(self._failed)).agrees:
                    break
                tried = (tried or comparison.coverage.samples) + len(comparison.coverage.variations)
            else:
                assert isinstance(pair.candidate, OnnxSide)
                return pair.candidate.model, tried
            if _has_edits(diagnosis):
                nodes = [name for finding in diagnosis.findings for name in finding.candidate_nodes]
                self.remarks.append(f"Further inputs showed a fault at {listing(nodes)}, which is repaired too.")
            elif not diagnosis.is_rounding:
                break
        record_verification(findings, passed=False)
        reason = diagnosis.findings[0].summary if diagnosis.findings else diagnosis.summary
        raise _NoFixError(f"the repaired model still fails the comparison. {reason.rstrip('.')}")

    def _repaired(self, comparison: Comparison, trial: Trial, diagnosis: Diagnosis) -> Graph:
        candidate = comparison.samples.pair.candidate
        assert isinstance(candidate, OnnxSide)
        if _has_edits(diagnosis) or not (diagnosis.agrees or diagnosis.is_rounding):
            return _edited(candidate.graph, diagnosis)
        replayed = diagnosis.replayed or Experiments(trial).replay_result()
        if not (replayed and reduced_kind(comparison.samples.pair) and can_rank(replayed.replayer)):
            raise _NoFixError("the candidate rounds no more than the reference, so no region can be widened")
        budget = Rescue(comparison.plan.tolerance, comparison.samples, trial, replayed.replayer)
        if not (met := budget.met(self._original.samples.pair.candidate)):
            raise _NoFixError(f"it meets {budget} only with all of it in float32, which is the reference")
        self.advice = met.advice
        self.remarks.append(met.account)
        return met.graph


def _has_edits(diagnosis: Diagnosis) -> bool:
    return any(located(finding).edits for finding in diagnosis.findings)


def _edited(graph: Graph, diagnosis: Diagnosis) -> Graph:
    if not (edits := [edit for finding in diagnosis.findings for edit in located(finding).edits]):
        raise _NoFixError(_cure_elsewhere(diagnosis.findings))
    if not (edited := applied(graph, edits)):
        raise _NoFixError("the reference's nodes do not fit into the candidate")
    return edited

"""`--fix`: the candidate with its faulty regions repaired, written only once it has passed the comparison."""

from dataclasses import replace
from pathlib import Path

from onnxparity import progress
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.trial import survey_of
from onnxparity.explain.located import located
from onnxparity.findings import Finding, Fix, Written
from onnxparity.graph.draws import has_fixed_draws
from onnxparity.graph.edit import applied
from onnxparity.graph.load import Model, copy_of, load_model
from onnxparity.graph.model import Graph
from onnxparity.graph.saving import with_graph, write_model
from onnxparity.jobs.budget import WORTH_CUTTING, ErrorBudget
from onnxparity.jobs.inquiry import Inquiry, summary_of
from onnxparity.jobs.investigation import investigate
from onnxparity.jobs.precision import can_rank, reduced_kind
from onnxparity.limits import MAX_REPAIRS
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.trial.trial import Trial
from onnxparity.wording import count, listing, sentences


class _NoFixError(Exception):
    pass


def write_fix(inquiry: Inquiry, diagnosis: Diagnosis, path: Path) -> Written:
    candidate = inquiry.samples.as_given.candidate
    if diagnosis.agrees and (inquiry.tolerance or inquiry.tally.worst_l2() <= WORTH_CUTTING):
        can_widen = bool(reduced_kind(inquiry.samples.pair)) and not inquiry.tolerance
        return Written(
            sentences("No model was written: there is nothing to fix.", can_widen and "--atol or --rtol sets a budget.")
        )
    if not isinstance(candidate, OnnxSide):
        return Written(f"No model was written: {_cure_elsewhere(diagnosis.findings)}.")
    fixer = _Fixer(inquiry)
    try:
        model, tried = fixer.fixed(candidate, diagnosis)
    except _NoFixError as error:
        return Written(f"No model was written: {error}.")
    files = write_model(model, path, external=len(candidate.files) > 1)
    for finding in diagnosis.findings:
        if finding.fix is None or located(finding).edits:
            finding.fix = Fix(finding.fix.summary if finding.fix else fixer.advice, verified=True)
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
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._failed: list[Trial] = []
        self.advice = "use the model that was written"
        self.remarks: list[str] = []

    def fixed(self, side: OnnxSide, diagnosis: Diagnosis) -> tuple[Model, int]:
        """The model, and the number of inputs that it agrees on. Fresh ones may show a further fault to repair."""
        inquiry = self._inquiry
        for _ in range(MAX_REPAIRS):
            trial = inquiry.trial or inquiry.first
            assert trial
            self._failed.append(trial)
            is_rounding = diagnosis.agrees or diagnosis.is_over_budget
            graph = self._widened(inquiry, trial, diagnosis) if is_rounding else _edited(side.graph, diagnosis)
            side = self._reloaded(side, graph, diagnosis)
            progress.say("verifying the repaired model")
            inquiry = inquiry.with_candidate(side, inquiry.samples.request.seed + 1, must_search=True)
            diagnosis = investigate(inquiry)
            if diagnosis.agrees:
                diagnosis = inquiry.on_samples(each.of(inquiry.samples.pair) for each in self._failed if not each.given)
            if diagnosis.agrees:
                return side.model, inquiry.coverage.samples + len(inquiry.coverage.variations)
            if not diagnosis.is_over_budget:
                if not any(located(each).edits for each in diagnosis.findings):
                    break
                nodes = [name for finding in diagnosis.findings for name in finding.candidate_nodes]
                self.remarks.append(f"Further inputs showed a fault at {listing(nodes)}, which is repaired too.")
        reason = diagnosis.findings[0].summary if diagnosis.findings else summary_of(diagnosis)
        raise _NoFixError(f"the repaired model still fails the comparison. {reason.rstrip('.')}")

    def _reloaded(self, side: OnnxSide, graph: Graph, diagnosis: Diagnosis) -> OnnxSide:
        """From its own bytes, so that what is verified is what gets written."""
        if has_fixed_draws(graph):
            raise _NoFixError("the faulty region draws random numbers")
        reference, model = self._inquiry.samples.as_given.reference, side.model
        if diagnosis.verdict == "invalid" and isinstance(reference, OnnxSide):
            model, graph = _with_shapes_of(reference.graph, model, graph, self._inquiry.samples.pair.outputs)
        path = side.engine.workspace.staged(with_graph(model, graph))
        return OnnxSide(side.name, load_model(path), path, side.engine)

    def _widened(self, inquiry: Inquiry, trial: Trial, diagnosis: Diagnosis) -> Graph:
        survey = diagnosis.survey or survey_of(trial)
        if not (survey and reduced_kind(inquiry.samples.pair) and can_rank(survey.replayer)):
            raise _NoFixError("the candidate rounds no more than the reference, so no region can be widened")
        budget = ErrorBudget(inquiry.tolerance, inquiry.samples, trial, survey.replayer)
        if not (met := budget.met(self._inquiry.samples.pair.candidate)):
            raise _NoFixError(f"it meets {budget} only with all of it in float32, which is the reference")
        self.advice = met.advice
        self.remarks.append(met.account)
        return met.graph


def _edited(graph: Graph, diagnosis: Diagnosis) -> Graph:
    if not (edits := [edit for finding in diagnosis.findings for edit in located(finding).edits]):
        raise _NoFixError(_cure_elsewhere(diagnosis.findings))
    if not (edited := applied(graph, edits)):
        raise _NoFixError("the reference's nodes do not fit into the candidate")
    return edited


def _with_shapes_of(reference: Graph, model: Model, graph: Graph, outputs: dict[str, str]) -> tuple[Model, Graph]:
    """An invalid model's declared shapes may be the very thing that is wrong with it."""
    skeleton = copy_of(model.skeleton)
    del skeleton.graph.value_info[:]
    declared = {
        own: reference.declared[name]
        for name, own in outputs.items()
        if reference.spec(name).dtype == graph.spec(own).dtype
    }
    return replace(model, skeleton=skeleton), replace(graph, declared={**graph.declared, **declared})

"""`--fix`: the candidate with its faulty regions repaired, written only once it has passed the comparison."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import onnx

from onnxparity import progress
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.tolerance import Tolerance
from onnxparity.diagnose.trial import survey_of
from onnxparity.errors import RunError
from onnxparity.explain.located import located
from onnxparity.findings import Finding, Fix, Written
from onnxparity.graph.draws import has_fixed_draws
from onnxparity.graph.edit import applied
from onnxparity.graph.load import Model, load_model
from onnxparity.graph.model import Graph
from onnxparity.graph.saving import with_graph, write_model
from onnxparity.jobs.inquiry import Inquiry
from onnxparity.jobs.investigation import investigate
from onnxparity.jobs.precision import can_rank, reduced_kind
from onnxparity.limits import MAX_REPAIRS
from onnxparity.locate.naming import nodes_to_name
from onnxparity.noise.accuracy import Tally
from onnxparity.repair.widen import Widening
from onnxparity.report.headline import headline
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.trial.trial import Trial
from onnxparity.wording import count, listing

_FRESH = 4
"""Inputs like the user's, on which a budget must hold too."""


class _NoFixError(Exception):
    pass


def write_fix(inquiry: Inquiry, diagnosis: Diagnosis, path: Path, spare: list[Path]) -> Written:
    candidate = inquiry.samples.as_given.candidate
    if diagnosis.agrees:
        advice = " --atol or --rtol sets a budget for it to meet." if reduced_kind(inquiry.samples.pair) else ""
        return Written(f"No model was written: there is nothing to fix.{advice}")
    if not isinstance(candidate, OnnxSide) or not inquiry.trial:
        return Written(f"No model was written: {_cure_elsewhere(diagnosis.findings)}.")
    fixer = _Fixer(inquiry)
    try:
        model, tried = fixer.fixed(candidate, diagnosis)
    except _NoFixError as error:
        return Written(f"No model was written: {error}.")
    write_model(model, path, external=len(candidate.files) > 1, spare=spare)
    for finding in diagnosis.findings:
        finding.fix = Fix(
            finding.fix.summary if finding.fix else fixer.done[0] if fixer.done else "use the model that was written",
            True,
        )
    before, after = (len(each.skeleton.graph.node) for each in (candidate.model, model))
    sentences = [
        f"Wrote {path}: {count(after, 'node')}, where the candidate has {before:,}.",
        f"Verified against the reference on {count(tried, 'input')}, fresh ones among them.",
        *fixer.remarks,
    ]
    return Written(" ".join(sentences), str(path))


def _cure_elsewhere(findings: list[Finding]) -> str:
    advice = list(dict.fromkeys(finding.fix.summary for finding in findings if finding.fix))
    return f"the cure is no edit to the candidate's graph, but: {'; '.join(advice)}" if advice else "no cure is known"


class _Fixer:
    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._failed: list[Trial] = []
        self.done: list[str] = []
        self.remarks: list[str] = []

    def fixed(self, side: OnnxSide, diagnosis: Diagnosis) -> tuple[Model, int]:
        """The model, and the number of inputs that it agrees on. Fresh ones may show a further fault to repair."""
        inquiry = self._inquiry
        for _ in range(MAX_REPAIRS):
            assert inquiry.trial
            self._failed.append(inquiry.trial)
            side = self._reloaded(side, self._repaired(side, inquiry, diagnosis), diagnosis)
            progress.say("verifying the repaired model")
            inquiry = inquiry.with_candidate(side, inquiry.samples.request.seed + 1, must_search=True)
            diagnosis = investigate(inquiry)
            if diagnosis.agrees:
                diagnosis = inquiry.on_samples(each.of(inquiry.samples.pair) for each in self._failed if not each.given)
            if diagnosis.agrees:
                return side.model, inquiry.coverage.samples + len(inquiry.coverage.variations)
            if not inquiry.trial or not (
                diagnosis.is_over_budget or any(located(each).edits for each in diagnosis.findings)
            ):
                break
            if not diagnosis.is_over_budget:
                nodes = [name for finding in diagnosis.findings for name in finding.candidate_nodes]
                self.remarks.append(f"Further inputs showed a fault at {listing(nodes)}, which is repaired too.")
        reason = (
            diagnosis.findings[0].summary
            if diagnosis.findings
            else diagnosis.headline or headline(diagnosis.verdict, diagnosis.outputs)
        )
        raise _NoFixError(f"the repaired model still fails the comparison. {reason.rstrip('.')}")

    def _repaired(self, side: OnnxSide, inquiry: Inquiry, diagnosis: Diagnosis) -> Graph:
        if diagnosis.is_over_budget and inquiry.tolerance:
            return self._widened(side, inquiry, inquiry.tolerance, diagnosis)
        edits = [edit for finding in diagnosis.findings for edit in located(finding).edits]
        if not edits:
            raise _NoFixError(_cure_elsewhere(diagnosis.findings))
        graph = applied(side.graph, edits)
        if graph is None:
            raise _NoFixError("the reference's nodes do not fit into the candidate")
        return graph

    def _reloaded(self, side: OnnxSide, graph: Graph, diagnosis: Diagnosis) -> OnnxSide:
        """From its own bytes, so that what is verified is what gets written."""
        if has_fixed_draws(graph):
            raise _NoFixError("the faulty region draws random numbers")
        reference, model = self._inquiry.samples.as_given.reference, side.model
        if diagnosis.verdict == "invalid" and isinstance(reference, OnnxSide):
            model, graph = _with_shapes_of(reference.graph, model, graph, self._inquiry.samples.pair.outputs)
        path = side.engine.workspace.staged(with_graph(model, graph))
        return OnnxSide(side.name, load_model(path), path, side.engine)

    def _widened(self, side: OnnxSide, inquiry: Inquiry, budget: Tolerance, diagnosis: Diagnosis) -> Graph:
        assert inquiry.trial
        samples = inquiry.samples
        survey = diagnosis.survey or survey_of(inquiry.trial)
        if not (survey and reduced_kind(samples.pair) and can_rank(survey.replayer)):
            raise _NoFixError("the candidate rounds no more than the reference, so no region can be widened")
        widening = Widening(survey.replayer)
        trials = [inquiry.trial, *(samples.trials() if inquiry.trial.given else ())]
        alike = (
            Trial(samples.pair, sample, given=False) for sample in samples.variations(inquiry.trial.sample).alike()
        )
        fresh = (trial for trial in islice(alike, _FRESH * (MAX_REPAIRS + 1)) if trial.reference.failure is None)

        def misses(graph: Graph, among: list[Trial]) -> Trial | None:
            results = side.engine.run_each(graph, (trial.candidate.feeds for trial in among))
            try:
                pairs = zip(among, results, strict=True)
                return next(
                    (
                        trial
                        for trial, result in pairs
                        if budget.is_exceeded(trial.reference.outputs, trial.candidate.compared(result))
                    ),
                    None,
                )
            except RunError:
                return among[0]

        # Only the inputs that were seen to miss the budget are run at every step of the bisection.
        hard = trials[:1]
        while found := widening.fewest(lambda graph: misses(graph, hard) is None):
            graph, regions = found
            trials += islice(fresh, _FRESH)
            if missed := misses(graph, trials):
                hard.insert(0, missed)
                continue
            nodes = [node for region in regions for node in nodes_to_name(region, region.base)[:1]]
            self.done.append(f"keep {listing(nodes)} in float32")
            self.remarks.append(
                f"It keeps {len(regions):,} of {count(widening.regions, 'region')} in float32, and meets {budget}. {_gain(side, graph, trials)}"
            )
            return graph
        raise _NoFixError(f"it meets {budget} only with all of it in float32, which is the reference")


def _gain(side: OnnxSide, graph: Graph, trials: list[Trial]) -> str:
    trials = [trial for trial in trials if trial.given] or trials
    before, after = Tally(), Tally()
    for trial, result in zip(
        trials, list(side.engine.run_each(graph, (each.candidate.feeds for each in trials))), strict=True
    ):
        before.add(trial.reference.outputs, trial.candidate.outputs)
        after.add(trial.reference.outputs, trial.candidate.compared(result))
    errors = [max((each.relative_l2 or 0 for each in tally.accuracies()), default=0) for tally in (before, after)]
    sizes = [(each.size * each.dtype.itemsize, each.dtype.itemsize < 4) for each in graph.used_constants.values()]
    narrow = sum(size for size, is_narrow in sizes if is_narrow) / max(sum(size for size, _ in sizes), 1)
    return f"The relative L2 error goes from {errors[0]:.2g} to {errors[1]:.2g}, and {narrow:.0%} of the weight bytes stay narrow."


def _with_shapes_of(reference: Graph, model: Model, graph: Graph, outputs: dict[str, str]) -> tuple[Model, Graph]:
    """An invalid model's declared shapes may be the very thing that is wrong with it."""
    skeleton = onnx.ModelProto.FromString(model.skeleton.SerializeToString())
    del skeleton.graph.value_info[:]
    declared = {
        own: reference.declared[name]
        for name, own in outputs.items()
        if reference.spec(name).dtype == graph.spec(own).dtype
    }
    return replace(model, skeleton=skeleton), replace(graph, declared={**graph.declared, **declared})

"""What the inputs that passed have shown, which becomes the report if none fails."""

from dataclasses import replace
from itertools import chain

from onnxparity import policy
from onnxparity.causes.diagnose import explain, problem_of
from onnxparity.causes.problem import Diagnosis
from onnxparity.causes.rounding import inaccurate_operator
from onnxparity.findings import Coverage, Gap, Quality
from onnxparity.pipeline.plan import Plan
from onnxparity.report import headlines
from onnxparity.signals import Signal
from onnxparity.verdict.experiments import Experiments
from onnxparity.verdict.judge import Judgement, judge_together


class Agreement:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._count = 0
        self._worst: dict[bool, dict[str, Gap]] = {True: {}, False: {}}
        """For the samples and for their variations, each output's worst gap."""
        self._shown: Diagnosis | None = None
        """That of the first input on which the bits differ, or else of the first input."""
        self._notes: dict[object, list[str]] = {}
        """By the kind of excuse, so that each is told once."""
        self._noisy: Experiments | None = None
        """The first float32 sample with enough error to look for an inaccurate operator."""

    def add(self, experiments: Experiments, judgement: Judgement) -> None:
        plan, is_sample = self._plan, not experiments.trial.is_variation
        self._count += 1
        for gap in judgement.outputs:
            self._worst[is_sample][gap.name] = max(self._worst[is_sample].get(gap.name, gap), gap, key=_weakness)
        kind, diagnosis = judgement.excuse and judgement.excuse.kind, Diagnosis(judgement.verdict)
        is_shown = self._shown is None or (self._shown.verdict == "identical" and judgement.verdict != "identical")
        if plan.explains and (is_shown or not self._notes.get(kind)):
            diagnosis = explain(problem_of(experiments, judgement))
            self._notes[kind] = self._notes.get(kind) or diagnosis.notes
        self._shown = diagnosis if is_shown else self._shown
        errors = [gap.error_to_spread or 0 for gap in judgement.outputs if gap.basis == "rounding"]
        is_wanted = plan.explains and not plan.is_one_of_many and is_sample and not self._noisy
        if is_wanted and max(errors, default=0) > policy.NOTEWORTHY and not experiments.noise().is_reduced():
            self._noisy = experiments

    def outputs(self) -> list[Gap]:
        """Give the samples' worst gaps; or, where those gave the same bits, their variations'."""
        samples, variations = self._worst[True], self._worst[False]
        differ = any(gap.basis != "bits" for gap in samples.values())
        return list((samples if differ else samples | variations).values())

    def diagnosis(self, coverage: Coverage, pooled: dict[str, Signal], quality: Quality | None) -> Diagnosis:
        # With no sample of the user's, a few quiet variations do not outweigh the inputs that rounding swamped.
        swamped = sum(each.reason == "swamped" for each in coverage.set_aside)
        if self._shown is None or (coverage.source == "generated" and swamped >= self._count):
            return Diagnosis("inconclusive", headline=headlines.nothing_left(coverage.set_aside))
        inaccurate = inaccurate_operator(self._noisy) if self._noisy else None
        notes = [*chain(*self._notes.values()), *filter(None, [inaccurate])]
        outputs = (
            self.outputs() if self._plan.is_one_of_many else judge_together(self.outputs(), pooled, quality).outputs
        )
        tolerance = self._plan.tolerance if self._shown.verdict != "identical" else None
        headline = headlines.against_tolerance(outputs, tolerance) if tolerance else None
        return replace(self._shown, outputs=outputs, notes=notes, headline=headline, trial=None)


def _weakness(gap: Gap) -> tuple[object, ...]:
    """Order gaps from the best evidence for a pass to the weakest."""
    is_excused = gap.basis not in ("bits", "rounding")
    return not gap.agrees, is_excused, gap.error_to_spread or 0, gap.max_error or 0, gap.basis != "bits"

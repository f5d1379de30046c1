"""What the report of a pass tells beside its verdict: one input's regions, and a note on each kind of exemption."""

from dataclasses import replace
from itertools import chain

from onnxparity import policy
from onnxparity.causes.diagnose import explain, problem_of
from onnxparity.causes.problem import Diagnosis
from onnxparity.causes.rounding import inaccurate_operator
from onnxparity.evidence.examine import Examination
from onnxparity.evidence.experiments import Experiments
from onnxparity.pipeline.audits import Audits
from onnxparity.pipeline.plan import Plan
from onnxparity.verdict.judge import Judgement


class Agreement:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._shown: Diagnosis | None = None
        """That of the first input on which the bits differ, or else of the first input."""
        self._notes: dict[object, list[str]] = {}
        """By the kind of exemption, so that each is told once."""
        self._noisy: Experiments | None = None
        """The first float32 sample with enough error to look for an inaccurate operator."""
        self._audits = Audits()

    def add(self, examination: Examination, judgement: Judgement) -> None:
        plan, entry = self._plan, examination.entry
        if not plan.explains or entry.is_bare:
            return
        if entry.kind == "sample" and entry.is_given and not entry.is_as_written:
            self._audits.add(examination)
        kind = examination.removal and examination.removal.kind
        is_shown = self._shown is None or (self._shown.verdict == "identical" and judgement.verdict != "identical")
        if is_shown or not self._notes.get(kind):
            diagnosis = explain(problem_of(examination, judgement))
            self._notes[kind] = self._notes.get(kind) or diagnosis.notes
            self._shown = diagnosis if is_shown else self._shown
        errors = [gap.error_to_spread or 0 for gap in judgement.outputs if gap.basis == "rounding"]
        is_wanted = not (plan.is_one_of_many or entry.kind == "variation" or entry.is_reduced or self._noisy)
        if is_wanted and max(errors, default=0) > policy.NOTEWORTHY:
            self._noisy = examination.experiments

    def diagnosis(self, judgement: Judgement) -> Diagnosis:
        inaccurate = inaccurate_operator(self._noisy) if self._noisy else None
        notes = [*chain(*self._notes.values()), *filter(None, [inaccurate])]
        notes += self._audits.notes() if judgement.passes else []
        shown = self._shown or Diagnosis(judgement.verdict)
        return replace(
            shown, verdict=judgement.verdict, outputs=judgement.outputs, notes=notes, headline=None, trial=None
        )

"""The findings that a sweep already has, and the test of whether they are all that is wrong with another sample."""

from dataclasses import dataclass, replace
from itertools import chain

from onnxparity import policy
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.problem import Diagnosis
from onnxparity.evidence.examine import at_a_glance, passes
from onnxparity.repair.fixes import with_fixes
from onnxparity.sides.trial import Pair, Trial
from onnxparity.tensors.distance import norm_of_difference
from onnxparity.verdict.judge import Judgement
from onnxparity.verdict.record import Criteria

_MOST_FINDINGS = 4
"""In one diagnosis that is kept. Each takes a session that stays open."""
_MOST_DIAGNOSES = 4
"""That are kept. Each that does not fit a sample costs it a run."""
_OF_ONE_INPUT = ("calibration", "preprocessing", "tie")
"""Causes whose fix may fix another sample by chance, or of another fault."""


@dataclass(frozen=True)
class _Fixed:
    explanations: list[Explanation]
    whole: Pair
    """With all their fixes."""
    but_one: list[Pair]
    """With all the fixes but each in turn, if there are several."""


class KnownFindings:
    def __init__(self) -> None:
        self._fixed: list[_Fixed] = []

    def learn(self, pair: Pair, diagnosis: Diagnosis) -> bool:
        """Keep a diagnosis whose fixes were verified, and say whether it was kept."""
        found = diagnosis.explanations
        is_general = all(each.is_verified and each.cause not in _OF_ONE_INPUT for each in found)
        is_new = all({each.key for each in found} != {each.key for each in old.explanations} for old in self._fixed)
        has_room = len(found) <= _MOST_FINDINGS and len(self._fixed) < _MOST_DIAGNOSES
        if diagnosis.verdict != "different" or diagnosis.is_rounding or not (is_general and is_new and has_room):
            return False
        others = [[each for each in found if each is not left_out] for left_out in found if found[1:]]
        whole, *but_one = (_with_fixes(pair, each) for each in (found, *others))
        if not (whole and all(but_one)):
            return False
        self._fixed.append(_Fixed(found, whole, list(filter(None, but_one))))
        return True

    def diagnose(self, trial: Trial) -> Diagnosis | None:
        """Explain a sample that plainly fails, passes with a kept diagnosis's fixes, and needs each of them."""
        if not (self._fixed and (judgement := _plain_failure(trial))):
            return None
        for fixed in self._fixed:
            after = _rerun(trial, fixed.whole)
            if not (_has_lost_most(trial, after) and passes(after)):
                continue
            if all(_plain_failure(_rerun(trial, each)) for each in fixed.but_one):
                told = [FIXED_BY_A_KNOWN_FIX]
                found = [replace(each, details=[*told], gap=None, headline=None) for each in fixed.explanations]
                return Diagnosis(judgement.verdict, found, judgement.outputs)
        return None


def _with_fixes(pair: Pair, explanations: list[Explanation]) -> Pair | None:
    """Give the fixed pair. A graph that has changed gets a session of its own, so that the original's stays open."""
    if not (fixed := with_fixes(pair, chain(*(each.fixes for each in explanations)))):
        return None
    for role, side in fixed.by_role.items():
        if side is not pair.by_role[role] and side.onnx:
            fixed = fixed.with_side(role, side.onnx.in_its_own_session())
    return fixed


def _rerun(trial: Trial, pair: Pair) -> Trial:
    is_same = pair.reference is trial.pair.reference and pair.outputs.keys() == trial.pair.outputs.keys()
    return Trial(pair, trial.reference, pair.run_side("candidate", trial.sample)) if is_same else pair.run(trial.sample)


def _plain_failure(trial: Trial) -> Judgement | None:
    """Give the verdict on a trial whose outputs are plainly beyond rounding; None for any other."""
    judgement = at_a_glance(trial).judged(Criteria())
    if judgement.verdict != "different" or judgement.is_rounding:
        return None
    return replace(judgement, outputs=[replace(gap, allowance=None) for gap in judgement.outputs])


def _has_lost_most(before: Trial, after: Trial) -> bool:
    if after.has_failed():
        return False
    old, new = (norm_of_difference(each.reference.outputs, each.candidate.outputs) for each in (before, after))
    return any(new.get(name, error) < policy.MOST * error for name, error in old.items())


# What the report says

FIXED_BY_A_KNOWN_FIX = "The fix makes the sides agree on this sample. `compare` on it gives the figures."

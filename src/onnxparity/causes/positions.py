"""One side counts its tokens' positions in another way: the other agrees with it once it is given such positions."""

from collections.abc import Iterator

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, hypothesis, is_beyond_rounding, takes_tokens
from onnxparity.causes.source import source_at_fault
from onnxparity.findings import Cause, Role
from onnxparity.inputs.text.feeds import TOKENS, cached_length, completed, has_tokens, without_padding
from onnxparity.report.statement import statement
from onnxparity.sides.side import Run
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Array, Spec, Values

_POSITIONS = "position_ids"


@hypothesis("export-mistranslation", takes_tokens, is_beyond_rounding)
def in_trial(problem: Problem) -> list[Explanation]:
    trial = problem.trial
    if trial.has_failed() or not has_tokens(trial.sample):
        return []
    for run in trial.runs:
        other = trial.other(run)
        for counting, positions in _countings(trial.sample):
            if not (again := _given(run, positions)):
                break
            changed = without_padding(trial.with_run(again))
            if not changed.has_failed() and _is_fixed_by(problem, run, changed):
                return [_explanation(problem, other, counting)]
    return []


def _countings(sample: Values) -> Iterator[tuple[str, Array]]:
    rows, length = sample[TOKENS].shape
    given = {name: value for name, value in sample.items() if name != _POSITIONS}
    usual, steps = completed(given, {_POSITIONS: Spec()})[_POSITIONS], np.tile(np.arange(length), (rows, 1))
    past = cached_length(sample)
    if past:
        yield "restart", steps
    if not np.array_equal(usual, past + steps):
        yield from (("with padding", past + steps), ("without padding", usual))
    yield from (("one more", usual + 1), ("one less", np.maximum(usual - 1, 0)))


def _given(run: Run, positions: Array) -> Run | None:
    """Run a side with these positions; None if it takes none."""
    if _POSITIONS in run.inputs:
        return run.rerun(run.sample | {_POSITIONS: positions})
    side = run.side.also_given({_POSITIONS: positions})
    return run.rerun(side=side) if side else None


def _is_fixed_by(problem: Problem, run: Run, changed: Trial) -> bool:
    right = changed.other(run).outputs
    allowance = problem.experiments.noise().declared().centred_on(right)
    return allowance.confirms_fix(
        getattr(without_padding(problem.trial), run.role).outputs, getattr(changed, run.role).outputs
    )


def _explanation(problem: Problem, wrong: Run, counting: str) -> Explanation:
    takes_them = _POSITIONS in wrong.inputs
    shown = positions_differ(wrong.role, counting, takes_them)
    advice, regions = None if takes_them else EXPORT_POSITIONS, problem.experiments.regions()
    cause: Cause = "graph-rewrite" if len(problem.trial.graph_runs) == 2 else "export-mistranslation"
    if not (regions and regions.faults):
        return Explanation(cause, shown, advice)
    region = regions.faults[0].region
    return of_region(region, cause, shown, advice, source=source_at_fault(region))


# What the report says

_COUNTING = {
    "restart": "start at 0 on every step, and do not go on from the cache",
    "with padding": "count padding too",
    "without padding": "leave padding out of the count",
    "one more": "are one too high",
    "one less": "are one too low",
}
EXPORT_POSITIONS = "export with position_ids as an input, and feed it"


@statement
def positions_differ(role: Role, counting: str, takes_them: bool) -> str:
    lacking = " It takes no position_ids." if not takes_them else ""
    return f"The {role}'s positions {_COUNTING[counting]}: given such position_ids, the other side agrees.{lacking}"

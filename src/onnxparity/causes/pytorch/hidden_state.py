"""A module's answer depends on the calls before it."""

from dataclasses import replace

from onnxparity.causes.explanation import Explanation
from onnxparity.causes.nondeterminism import unrepeated
from onnxparity.causes.problem import Problem, has_a_module, hypothesis
from onnxparity.causes.pytorch.blame import Blame, first_to_differ
from onnxparity.evidence.experiments import answers_differently
from onnxparity.findings import Statement
from onnxparity.report import headlines
from onnxparity.report.statement import Text, statement
from onnxparity.sides.pytorch import ModuleRun, module_runs


@hypothesis("hidden-state", has_a_module)
def in_trial(problem: Problem) -> list[Explanation]:
    """Explain a trial by state that a module keeps from one call to the next."""
    for run in module_runs(problem.trial.runs):
        fresh = run.under(earlier_calls=()) if run.side.conditions.earlier_calls else None
        if fresh and (run.failure or _is_remembered(fresh, run)):
            found = _explanation(run, remembers_calls())
            place = Blame("", []) if run.failure else first_to_differ(run, fresh)
            return [replace(found, source=place.source_in(run), headline=headlines.DEPENDS_ON_CALLS)]
    # Every run starts from the module's first state, so one that does not repeat itself keeps state outside that.
    signs = ((run, unrepeated(run)) for run in module_runs([problem.examination.unsteady]))
    return [_explanation(run, state_elsewhere(sign)) for run, sign in signs if sign]


def _is_remembered(fresh: ModuleRun, later: ModuleRun) -> bool:
    """Say whether earlier calls change the answer, other than by using up random numbers, which is no state."""
    return answers_differently(fresh, later) and not answers_differently(fresh, fresh.under(seed=1))


def _explanation(run: ModuleRun, shown: Statement) -> Explanation:
    return Explanation("hidden-state", shown, PASS_THE_STATE, at_fault=run.role)


# What the report says

PASS_THE_STATE = "pass the state in as an input, and return the new state as an output"


@statement
def remembers_calls() -> str:
    return "The module answers one input differently after an earlier call: it keeps state between calls."


@statement
def state_elsewhere(sign: Text) -> str:
    return f"{sign} Its buffers, attributes and seeds were restored in between, so it keeps state somewhere else."

"""A module gives another answer with another seed. If dropout draws the numbers, that is training mode."""

from dataclasses import replace

from onnxparity.causes.explanation import Explanation
from onnxparity.causes.problem import Problem, has_a_module, hypothesis
from onnxparity.causes.pytorch.blame import first_to_differ
from onnxparity.causes.pytorch.module_mode import fixed_by_eval, in_eval_mode
from onnxparity.evidence.experiments import answers_differently
from onnxparity.report.statement import statement
from onnxparity.sides.pytorch import ModuleRun, module_runs


@hypothesis("nondeterminism", has_a_module)
def in_trial(problem: Problem) -> list[Explanation]:
    """Explain a trial by random numbers that a module draws, in dropout or elsewhere."""
    for run in module_runs(problem.trial.runs if problem.is_beyond_rounding else [problem.examination.unsteady]):
        if not (other := _reseeded(run)):
            continue
        place = first_to_differ(run, other)
        if not any("dropout" in operation.name for operation in place.operations):
            found = Explanation("nondeterminism", draws_random_numbers(), PASS_THE_NOISE)
        elif (evaluated := in_eval_mode(run)) and not _reseeded(evaluated):
            found = fixed_by_eval(evaluated, dropout_is_on(), place.source_in(run))
        else:
            found = Explanation("training-mode", dropout_is_on(), PASS_TRAINING)
        return [replace(found, at_fault=run.role, source=place.source_in(run))]
    return []


def _reseeded(run: ModuleRun) -> ModuleRun | None:
    """Run the module with another seed, if that changes its answer."""
    other = run.under(seed=run.side.conditions.seed + 1)
    return other if answers_differently(run, other) else None


# What the report says

PASS_TRAINING = "pass training=self.training to the dropout call"
PASS_THE_NOISE = "pass the random numbers in as an input"


@statement
def dropout_is_on() -> str:
    return "Dropout is on here: with another seed, the module gives another answer."


@statement
def draws_random_numbers() -> str:
    return "The module draws random numbers here: with another seed, it gives another answer."

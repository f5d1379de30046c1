"""A module is in training mode, and the difference goes, or shrinks, in eval mode."""

from operator import methodcaller

from onnxparity.causes.explanation import Explanation
from onnxparity.causes.problem import Problem, has_a_module, hypothesis, is_beyond_rounding
from onnxparity.causes.pytorch.blame import first_to_differ
from onnxparity.causes.pytorch.statistics import other_statistics
from onnxparity.evidence.experiments import answers_differently
from onnxparity.findings import Statement
from onnxparity.repair.fixes import reconfigured
from onnxparity.report.statement import statement
from onnxparity.sides.parts import Source
from onnxparity.sides.pytorch import ModuleRun, module_runs
from onnxparity.tensors.distance import relative_error
from onnxparity.wording import count


@hypothesis("training-mode", has_a_module, is_beyond_rounding)
def in_trial(problem: Problem) -> list[Explanation]:
    """Explain a trial by a module in training mode, along with whatever still differs in eval mode."""
    for run in module_runs(problem.trial.runs):
        if not (evaluated := in_eval_mode(run)):
            continue
        theirs, others = problem.trial.other(run).outputs, []
        if not problem.experiments.noise().declared().centred_on(theirs).confirms_fix(run.outputs, evaluated.outputs):
            if relative_error(theirs, evaluated.outputs) >= relative_error(theirs, run.outputs):
                continue
            others = problem.diagnose(problem.trial.with_side(run.role, evaluated.side)).explanations
        shown = module_in_training_mode(len(evaluated.side.conditions.evaluate), not others)
        place = first_to_differ(run, evaluated)
        found = fixed_by_eval(evaluated, shown, place.source_in(run))
        if (
            not others
            and problem.trial.graph_runs
            and any(each.name in ("batch_norm", "instance_norm") for each in place.operations)
        ):
            found.details.append(other_statistics(module_measures=True))
        return [found, *others]
    return []


def in_eval_mode(run: ModuleRun) -> ModuleRun | None:
    """Run the module in eval mode, if that changes its answer."""
    training = tuple(path for path, submodule in run.side.submodules.items() if submodule.is_training)
    other = run.under(evaluate=training) if training and not run.side.conditions.evaluate else None
    return other if other and answers_differently(run, other) else None


def fixed_by_eval(evaluated: ModuleRun, shown: Statement, source: Source) -> Explanation:
    fix = reconfigured(evaluated.role, methodcaller("under", evaluate=evaluated.side.conditions.evaluate))
    return Explanation("training-mode", shown, CALL_EVAL, at_fault=evaluated.role, source=source, fixes=[fix])


# What the report says

CALL_EVAL = "call .eval() on the module"


@statement
def module_in_training_mode(submodules: int, is_all: bool) -> str:
    outcome = f"In eval mode, {'the sides agree' if is_all else 'the difference is smaller'}."
    return f"The module is in training mode ({count(submodules, 'submodule')}), which first matters here. {outcome}"

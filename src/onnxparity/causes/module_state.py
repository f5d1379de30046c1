"""A module's answer depends on more than its input: on its mode, on earlier calls, or on random numbers."""

from operator import methodcaller

from onnxparity.causes.export import placed
from onnxparity.causes.located import Located
from onnxparity.errors import RunError
from onnxparity.findings import Finding, Fix
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.distance import plainly_close
from onnxparity.repair.cures import reconfigured
from onnxparity.sides.pytorch.blame import Blame
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.sides.pytorch.side import ModuleSide
from onnxparity.wording import count


def rerun(run: ModuleRun, side: ModuleSide) -> ModuleRun:
    return ModuleRun(run.role, side, {name: run.feeds[own] for name, own in run.inputs.items()}, run.inputs, run.names)


def in_eval_mode(run: ModuleRun) -> ModuleRun | None:
    """The run in eval mode, if that changes its answer."""
    training = tuple(path for path, submodule in run.side.submodules.items() if submodule.is_training)
    if not training or run.side.conditions.evaluate:
        return None
    other = rerun(run, run.side.under(evaluate=training))
    return other if _answers_differently(run, other) else None


def training_mode(run: ModuleRun, evaluated: ModuleRun, *, cures: bool) -> Finding:
    place = first_to_differ(run, evaluated)
    training = count(len(evaluated.side.conditions.evaluate), "submodule")
    outcome = "the sides agree" if cures else "the difference is smaller"
    summary = f"The module is in training mode ({training}), which first matters here. In eval mode, {outcome}."
    return placed(_cured_by_eval(summary, evaluated), place, run)


def _cured_by_eval(summary: str, evaluated: ModuleRun) -> Located:
    cure = reconfigured(evaluated.role, methodcaller("under", evaluate=evaluated.side.conditions.evaluate))
    return Located(
        "training-mode", summary, at_fault=evaluated.role, fix=Fix("call .eval() on the module"), cures=[cure]
    )


def hidden_state(run: ModuleRun) -> Finding | None:
    """For a run that follows an earlier call."""
    if not run.side.conditions.earlier_calls:
        return None
    fresh = rerun(run, run.side.under(earlier_calls=()))
    if not _answers_differently(fresh, run):
        return None
    summary = "The module answers one input differently after an earlier call: it keeps state between calls."
    fix = Fix("pass the state in as an input, and return the new state as an output")
    place = first_to_differ(run, fresh) if run.failure is None else Blame("", [])
    return placed(Finding("hidden-state", summary, at_fault=run.role, fix=fix), place, run)


def randomness(run: ModuleRun) -> Finding | None:
    other = rerun(run, run.side.under(seed=run.side.conditions.seed + 1))
    if not _answers_differently(run, other):
        return None
    place = first_to_differ(run, other)
    if any("dropout" in operation.name for operation in place.operations):
        summary = "Dropout is on here: with another seed, the module gives another answer."
        evaluated = in_eval_mode(run)
        if evaluated and randomness(evaluated) is None:
            return placed(_cured_by_eval(summary, evaluated), place, run)
        fix = Fix("pass training=self.training to the dropout call")
        return placed(Finding("training-mode", summary, at_fault=run.role, fix=fix), place, run)
    summary = "The module draws random numbers here: with another seed, it gives another answer."
    finding = Finding("nondeterminism", summary, at_fault=run.role, fix=Fix("pass the random numbers in as an input"))
    return placed(finding, place, run)


def fast_path(run: ModuleRun, allowance: Allowance) -> Finding | None:
    """Recording a module turns the fast path off, as exporting it does, so no region shows this difference."""
    classes = ("TransformerEncoder", "TransformerEncoderLayer", "MultiheadAttention")
    paths = [path for path, submodule in run.side.submodules.items() if submodule.class_name in classes]
    if not paths or not allowance.is_cured(run.outputs, rerun(run, run.side.under(fast_path=False)).outputs):
        return None
    summary = "Under no_grad this layer takes a fast path that zeroes padded positions. An export does not."
    fix = Fix("call torch.backends.mha.set_fastpath_enabled(False), or mask the padded positions yourself")
    cure = reconfigured(run.role, methodcaller("under", fast_path=False))
    return placed(Located("export-mistranslation", summary, fix=fix, cures=[cure]), Blame(paths[0], []), run)


def _answers_differently(run: ModuleRun, other: ModuleRun) -> bool:
    try:
        return not Allowance.assumed(run.outputs, run.side.narrow).admits(other.outputs)
    except RunError:
        return other.side.conditions.earlier_calls != ()


def first_to_differ(run: ModuleRun, other: ModuleRun) -> Blame:
    """The first operation whose result the other run does not have in the same submodule."""
    values, other_values = run.trace.values, other.trace.values
    theirs: dict[tuple[str, str], list[list[str]]] = {}
    for operation in other.operations:
        theirs.setdefault((operation.module, operation.name), []).append(operation.outputs)
    for operation in run.operations:
        counterparts = theirs.get((operation.module, operation.name))
        counterpart = counterparts.pop(0) if counterparts else []
        # What no output needs, such as a count of batches, is not where the answers part.
        needed = [
            (name, index)
            for index, name in enumerate(operation.outputs)
            if name in run.graph.producer and name in values
        ]
        if any(
            index >= len(counterpart) or not plainly_close(values[name], other_values[counterpart[index]])
            for name, index in needed
        ):
            return Blame(operation.module, [operation])
    return Blame("", [])

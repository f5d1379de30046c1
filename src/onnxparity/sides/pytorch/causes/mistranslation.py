"""The exported nodes compute something other than the module's operations, and no narrower cause holds."""

from dataclasses import replace
from operator import methodcaller

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem
from onnxparity.localize.naming import nodes_to_name
from onnxparity.localize.region import Region
from onnxparity.repair.cures import reconfigured
from onnxparity.report import advice, evidence
from onnxparity.sides.pytorch.causes.blame import blame
from onnxparity.sides.pytorch.run import ModuleTrace, module_runs

_WITH_A_FAST_PATH = ("TransformerEncoder", "TransformerEncoderLayer", "MultiheadAttention")


def in_trial(problem: Problem) -> list[Explanation]:
    """Try the fast path. Recording a module turns it off, as exporting does, so no region shows this difference."""
    for run in module_runs(problem.trial.runs) if problem.is_beyond_rounding else ():
        paths = [path for path, submodule in run.side.submodules.items() if submodule.class_name in _WITH_A_FAST_PATH]
        allowance = problem.experiments.noise().declared().centred_on(problem.trial.other(run).outputs)
        if paths and not (slow := run.under(fast_path=False)).failure and allowance.is_cured(run.outputs, slow.outputs):
            found = Explanation("export-mistranslation", evidence.fast_path(), advice.NO_FAST_PATH)
            cure = reconfigured(run.role, methodcaller("under", fast_path=False))
            return [replace(found, source=run.source_in(paths[0]), cures=[cure])]
    return []


def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region as a wrong export: of operations that are missing, mistranslated or added."""
    if not isinstance(run := region.base.run, ModuleTrace):
        return None
    place, nodes = blame(region, run), nodes_to_name(region, region.subject)
    calls = list(dict.fromkeys(operation.name for operation in place.operations))
    if place.is_missing:
        shown, fix = evidence.operations_missing(calls), advice.EXPORT_IT_ALL
    elif calls:
        shown, fix = evidence.mistranslated(calls, nodes), advice.write_otherwise(calls)
    else:
        shown, fix = evidence.nodes_added(nodes), advice.FIND_EXPORT_BRANCH
    return of_region(region, "export-mistranslation", shown, fix)

"""The file gives what an estimator does once one thing about one of its steps is changed."""

from dataclasses import replace
from typing import Any

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, has_a_foreign_side, hypothesis
from onnxparity.errors import RunError
from onnxparity.evidence.examine import passes
from onnxparity.evidence.replay.region import Region
from onnxparity.graph import ops
from onnxparity.report.statement import statement
from onnxparity.sides.foreign import ForeignTrace
from onnxparity.sides.side import Run
from onnxparity.wording import quoted


@hypothesis("export-mistranslation", has_a_foreign_side)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    run = region.traced.run
    if not isinstance(run, ForeignTrace) or not run.side.table or isinstance(region.actual, RunError):
        return None
    steps = {run.operators_in([node])[0].label: node for node in region.traced.graph.nodes}
    for label, place, kind, facts in run.side.ask("departures", feeds=run.feeds, labels=list(steps)):
        changed = run.rerun(side=replace(run.side, plan=run.side.plan | {"departure": [label, place]}))
        if not changed.failure and _gives_the_same(changed, region, problem):
            shown = as_if_changed(run.side.format, steps[label].op, kind, facts)
            trees = [node for node in region.replayed.graph.nodes if node.op in ops.TREES]
            only = trees if len(trees) == 1 else []
            advice = _ADVICE[kind].format(*facts)
            found = of_region(region, "export-mistranslation", shown, advice, only, is_systematic=True)
            return replace(found, source=run.source_of(steps[label]))
    return None


def _gives_the_same(changed: Run, region: Region, problem: Problem) -> bool:
    """Say whether the changed estimator agrees with the file: as a whole or, beside another fault, in this region."""
    if passes(problem.trial.with_run(changed), problem.tolerance):
        return True
    traced = changed.as_traced(region.replayed.run)
    result = traced.unfused_trace().values.get(region.traced.output) if traced else None
    return result is not None and region.is_fixed_by(result, instead_of=region.actual)


# What the report says

_TOLD = {
    "setting": "without its setting {0}",
    "rounds": "with the trees of {1} rounds. After early stopping, it predicts with those of {0}",
    "codes": "when it takes the values of {0} for the codes of their categories. It turns them into codes by itself",
    "missing category": "when an empty cell is no missing value. It has learnt that as a category",
    "probabilities": "when it calibrates probabilities. It was fitted on the raw scores of decision_function",
    "nearest knot": "when its isotonic calibration takes the nearest knot. It interpolates between the knots",
}
_ADVICE = {
    "setting": "fit with {0} at its default, which is all that the converter knows",
    "rounds": "convert just the rounds that you predict with, as booster[:{0}]",
    "codes": "feed the file each value's place in booster_.pandas_categorical",
    "missing category": 'feed the file the text "nan" for a missing category, or fill the gaps before the encoder',
    "probabilities": "convert with raw_scores=True for the inner classifier, so that its post_transform is NONE",
    "nearest knot": 'calibrate with method="sigmoid", or accept the error with --atol',
}


@statement
def as_if_changed(format: str, step: str, change: str, facts: list[Any]) -> str:
    words = [quoted(each) if isinstance(each, list) else each for each in facts]
    return f"The file gives what {format}'s {step} does {_TOLD[change].format(*words)}."

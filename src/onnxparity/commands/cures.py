"""The models that `--fix` chooses among: its own repair, and what ONNX Runtime's tool makes with other settings."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import helper

from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.errors import NoRoomError, RunError, UsageError
from onnxparity.evidence.timing import MOST_SAMPLES, Timing, fastest_of, timed
from onnxparity.findings import Cost
from onnxparity.graph.load import Model, load_model
from onnxparity.graph.precision import FLOAT32_RANK, precision_rank
from onnxparity.repair.holdout import Split
from onnxparity.repair.recipes import Recipe
from onnxparity.sides.side import OnnxSide, Side
from onnxparity.sides.trial import Trial, reduced_kind
from onnxparity.tensors.values import Values
from onnxparity.wording import duration, size

_MUCH_SMALLER = 0.9
"""Of the reference's size. To save less is no reason for a model that is worse and no faster."""
_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Cure:
    """A model that has passed the comparison."""

    comparison: Comparison
    inputs: int
    """On how many it agrees."""
    recipe: Recipe | None = None
    """The call that made it, if ONNX Runtime's tool did."""

    @property
    def model(self) -> Model:
        side = self.comparison.samples.as_given.candidate.onnx
        assert side
        return side.model

    @property
    def error(self) -> float:
        return self.comparison.ledger.as_run.largest_relative_l2()


def recipe_for(comparison: Comparison) -> Recipe | None:
    """Give the call that makes the candidate from the reference, if its model could take the candidate's place."""
    pair = comparison.samples.as_given
    ours, theirs = (side.onnx for side in pair.sides)
    if not (ours and theirs and ours.file) or ours.is_assembled or precision_rank(ours.graph) != FLOAT32_RANK:
        return None
    faces = [([(name, each.shape) for name, each in side.inputs.items()], list(side.outputs)) for side in pair.sides]
    return Recipe.like(theirs.model.graph) if faces[0] == faces[1] else None


def cure_by(recipe: Recipe, original: Comparison, failed: list[Trial]) -> Cure | None:
    """Run the tool, and compare its model as a repair is compared. `failed` are generated inputs that did."""
    ours, theirs = (side.onnx for side in original.samples.as_given.sides)
    assert ours and theirs
    try:
        trials = Split.of(original.samples.held_trials(), original.plan.scoring).fitting if recipe.is_calibrated else []
        path = recipe.run(ours.model, [each.reference.feeds for each in trials], theirs.engine.workspace)
        model = load_model(path)
        helper.set_model_props(model.skeleton, model.metadata | theirs.model.metadata)
        side = OnnxSide.of(theirs.name, model, path, theirs.engine)
        pair = original.samples.paired_with(replace(side.unzipped() if theirs.zipmaps else side, folder=theirs.folder))
        if not reduced_kind(pair):  # the tool has left every node alone
            return None
        search = "quick" if original.plan.search == "none" else original.plan.search
        comparison = original.of(pair, explains=False, search=search)
        passes = comparison.run(failed).agrees and comparison.searched_again(original.samples.request.seed + 1).agrees
    except NoRoomError:
        raise
    except (RunError, UsageError) as error:
        _log.debug("%s gives no model that can be compared: %s", recipe.tool, error)
        return None
    inputs = comparison.coverage.samples + len(comparison.coverage.variations)
    return Cure(comparison, inputs, recipe) if passes else None


def fastest(cures: list[Cure], original: Comparison) -> tuple[Cure, dict[object, Timing]]:
    """Time the cures beside both sides. Of those whose times cannot be told apart, the most accurate is taken."""
    samples, candidate = original.samples, original.samples.pair.candidate.onnx
    assert candidate
    if samples.recordings:
        return cures[0], {}
    sides: dict[object, tuple[Side, list[Values]]] = {
        role: (side, samples.feeds_of(role, MOST_SAMPLES)) for role, side in samples.pair.by_role.items()
    }
    for cure in cures:
        own = cure.comparison.samples
        sides[cure] = own.pair.candidate, own.feeds_of("candidate", MOST_SAMPLES)
    timings = timed(sides, candidate.engine.workspace)
    quickest = fastest_of(cures, {each: timings[each] for each in cures if each in timings})
    return min(quickest, key=lambda each: each.error), timings


def costs_of(cure: Cure, files: list[Path], timings: dict[object, Timing], original: Comparison) -> dict[str, Cost]:
    sizes = {role: side.size for role, side in original.samples.as_given.by_role.items()}
    seconds = {key: each.seconds for key, each in timings.items()}
    costs = {str(role): Cost(bytes, seconds.get(role)) for role, bytes in sizes.items()}
    return costs | {"fixed": Cost(sum(file.stat().st_size for file in files), seconds.get(cure))}


# What the report says


def before_and_after(costs: dict[str, Cost], *, is_no_faster: bool) -> str:
    reference, candidate, fixed = (
        " and ".join(text for text in (size(each.bytes), duration(each.seconds)) if text != "-")
        for each in costs.values()
    )
    others = ", and ".join(
        f"the {role} {told}" for role, told in (("candidate", candidate), ("reference", reference)) if told
    )
    told = f"It takes {fixed}{' for one sample' if costs['fixed'].seconds else ''}; {others}."
    if not is_no_faster:
        return told
    is_smaller = (costs["fixed"].bytes or 0) < _MUCH_SMALLER * (costs["reference"].bytes or 0)
    unless = ", unless you need the smaller file" if is_smaller else ""
    return f"{told} It is no faster than the reference here, so the reference is the better choice{unless}."

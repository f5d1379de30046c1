"""`--fix`: the candidate with its faulty regions repaired, written only once it has passed the comparison."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

from onnxparity import progress
from onnxparity.causes.explanation import record_verification
from onnxparity.causes.problem import Diagnosis
from onnxparity.commands.cures import Cure, before_and_after, costs_of, cure_by, fastest, recipe_for
from onnxparity.commands.fixed_folder import FolderCopy, takes_a_folder
from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.evidence.error_left import error_left
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.ranges import refitted, survey
from onnxparity.evidence.ranking import can_rank
from onnxparity.evidence.replay.replayer import Replayer
from onnxparity.evidence.timing import is_no_faster
from onnxparity.findings import Quality, Written
from onnxparity.graph import Graph, Node
from onnxparity.graph.draws import has_fixed_draws
from onnxparity.graph.edit import Edit, applied
from onnxparity.graph.load import Model
from onnxparity.graph.model import FILE_KEY
from onnxparity.graph.precision import quantized_nodes
from onnxparity.graph.saving import write_model
from onnxparity.inputs.comparable import relaid
from onnxparity.limits import MAX_REPAIRS
from onnxparity.repair.fixes import GraphFix, with_graph
from onnxparity.repair.holdout import Split
from onnxparity.repair.recipes import Recipe
from onnxparity.repair.rescue import WORTH_CUTTING, Rescue, meet_requirements, on_unseen, outputs_on
from onnxparity.report.sentences import no_model
from onnxparity.report.statement import say
from onnxparity.sides.opening import open_sides, parse
from onnxparity.sides.pretrained.edited import edited_file
from onnxparity.sides.side import OnnxSide
from onnxparity.sides.trial import Trial, reduced_kind
from onnxparity.wording import count, listing, sentences

_AS_GOOD = 1.5
"""Times the error of our own repair. The tool calibrates anew, so its model is never quite the same."""


class _NoFixError(Exception):
    pass


def write_fix(comparison: Comparison, diagnosis: Diagnosis, path: Path) -> Written:
    """Repair the candidate, compare it again, and write it if it passes. Otherwise say why not."""
    candidate = comparison.samples.as_given.candidate
    kind, has_target = (
        reduced_kind(comparison.samples.pair),
        comparison.plan.tolerance or comparison.plan.scoring.requirements,
    )
    error = comparison.ledger.as_run.largest_relative_l2() if kind else 0
    if diagnosis.agrees and (has_target or error <= WORTH_CUTTING):
        return Written(nothing_to_fix(can_widen=bool(kind and not has_target)))
    if diagnosis.verdict == "inconclusive" and comparison.ledger.verdict().misses:
        diagnosis = replace(diagnosis, is_rounding=True)  # a loss that is likely, though not sure, is worth curing
    if not (graphs := candidate.onnx):
        return Written(no_model(_fix_elsewhere(diagnosis)))
    if takes_a_folder(candidate.name, path):
        return _write_folder(comparison, diagnosis, path)
    return Written(no_model(IN_SEVERAL_FILES)) if graphs.is_assembled else _write_file(comparison, diagnosis, path)


def _write_folder(original: Comparison, diagnosis: Diagnosis, target: Path) -> Written:
    """Repair the files in a copy of a model's folder, until that passes as a user would open it."""
    comparison, explanations, repaired = original, diagnosis.explanations, set[str]()
    for _ in range(MAX_REPAIRS):
        side = comparison.samples.as_given.candidate.onnx
        assert side
        source, workspace = parse(side.name).program, side.engine.workspace
        copy = FolderCopy(Path(source), workspace)
        if not side.is_assembled:
            if not (written := _write_file(comparison, diagnosis, copy.path_of(side.files[0]))).path:
                return written
            repaired.add(side.files[0].name)
        elif not (models := _edited_files(side, diagnosis)):
            return Written(no_model(NODES_DO_NOT_FIT if _edits(diagnosis) else _fix_elsewhere(diagnosis)))
        else:
            for model in models:
                write_model(model, copy.path_of(model.files[0]), external=len(model.files) > 1)
                repaired.add(model.files[0].name)
        progress.say("verifying the repaired folder")
        failed = [diagnosis.trial] if diagnosis.trial and comparison.samples.is_new(diagnosis.trial) else []
        (again,) = open_sides(workspace, f"{copy.path}{side.name.removeprefix(source)}")
        comparison = original.of(original.samples.paired_with(again))
        if (diagnosis := comparison.run([each for each in failed if each.is_variation])).agrees:
            copy.deliver(target)
            record_verification(explanations, passed=True)
            return Written(folder_written(target, sorted(repaired)), str(target))
    return Written(no_model(still_fails(diagnosis.summary())))


def _edited_files(side: OnnxSide, diagnosis: Diagnosis) -> list[Model]:
    """Apply each finding's edits to the file that it names."""
    edits: dict[tuple[OnnxSide, OnnxSide], list[Edit]] = {}
    for each in diagnosis.explanations:
        named = {node.metadata.get(FILE_KEY) for node in each.nodes.get("candidate", ())} - {None}
        for fix in (fix for fix in each.fixes if isinstance(fix, GraphFix) and fix.role == "candidate"):
            step = side.later if side.later and fix.is_for_later_steps else side
            files = step.shipped.files if step.shipped else [step]
            file = next((file for file in files if file.files[0].name in named), files[-1])
            edits.setdefault((step, file), []).append(fix.edit)
    models = [edited_file(step, file, own) for (step, file), own in edits.items()]
    return list(filter(None, models)) if all(models) else []


def _write_file(comparison: Comparison, diagnosis: Diagnosis, path: Path) -> Written:
    """Find the cures, and write the fastest."""
    (reference, candidate), fixer = comparison.samples.as_given.sides, _Fixer(comparison)
    assert candidate.onnx
    try:
        cures, recipe = fixer.cures(diagnosis)
    except _NoFixError as error:
        return Written(no_model(error))
    by_tool = next((each for each in cures if each.recipe), None)
    # A model that passes already is repaired to cut its error, so a cure must do that too.
    accurate = [each for each in cures if not diagnosis.agrees or each.error <= _AS_GOOD * cures[0].error]
    best, timings = fastest(accurate, comparison)
    files = write_model(best.model, path, external=len(candidate.files) > 1)
    for each in diagnosis.explanations:
        each.advice = USE_THE_CALL if best.recipe else each.advice if each.advice and each.edits else fixer.advice
    record_verification(diagnosis.explanations, passed=True)

    costs = costs_of(best, files, timings, comparison)
    is_in_vain = reduced_kind(comparison.samples.pair) and is_no_faster(timings.get(best), timings.get("reference"))
    told = [
        model_written(files, len(candidate.onnx.model.graph.nodes), len(best.model.graph.nodes), best.inputs),
        *([] if best.recipe else [fixer.refit, *fixer.remarks]),
        before_and_after(costs, is_no_faster=bool(is_in_vain)),
        of_the_recipe(recipe, by_tool.error if by_tool else None, is_written=best is by_tool) if recipe else "",
    ]
    # Pasted, the call must not replace the model that was written with another.
    code = recipe.code(reference.files[0], path.with_suffix(f".by_tool{path.suffix}")) if recipe else []
    return Written(sentences(*told), str(path), [node.proto.name for node in fixer.named_nodes], code, costs)


def _fix_elsewhere(diagnosis: Diagnosis) -> str:
    return fix_elsewhere(dict.fromkeys(each.advice for each in diagnosis.explanations if each.advice))


class _Fixer:
    def __init__(self, comparison: Comparison) -> None:
        self._original = comparison
        self._failed: list[Trial] = []
        self._fitted: set[str] = set()
        self.advice = USE_THE_WRITTEN_MODEL
        self.remarks: list[str] = []
        self.refit: str | None = None
        """The account of the ranges that were fitted anew."""
        self.kept_wide: list[Node] = []

    @property
    def named_nodes(self) -> list[Node]:
        """Those that stay in float32, if ONNX Runtime's tools could be told of them all. They know only names."""
        nodes = {node.proto.name: node for node in self.kept_wide}
        return list(nodes.values()) if all(nodes) and reduced_kind(self._original.samples.pair) else []

    def cures(self, diagnosis: Diagnosis) -> tuple[list[Cure], Recipe | None]:
        """Give the models that pass, our own repair first, and the call of ONNX Runtime's tool that was tried last."""
        original, trial = self._original, diagnosis.trial
        like_the_candidate = recipe_for(original) if reduced_kind(original.samples.pair) else None
        is_lossy = diagnosis.is_rounding or diagnosis.agrees
        by_channel = like_the_candidate.by_channel() if like_the_candidate and is_lossy else None
        failed = [trial] if trial and original.samples.is_new(trial) else []
        # That cure keeps every node in integers, so no other can be faster.
        if by_channel and not diagnosis.agrees and (cure := cure_by(by_channel, original, failed)):
            return [cure], by_channel
        own, base = self._fixed(diagnosis), by_channel or like_the_candidate
        if not (base and self.named_nodes):
            return [own], None
        recipe = base.without(self.named_nodes)
        return [own, *filter(None, [cure_by(recipe, original, self._failed)])], recipe

    def _fixed(self, diagnosis: Diagnosis) -> Cure:
        """Repair the candidate until it passes. Fresh inputs may show a further fault."""
        comparison, plan, seed = self._original, self._original.plan, self._original.samples.request.seed
        explanations, was_quantized = diagnosis.explanations, reduced_kind(comparison.samples.pair) == "quantized"
        search = {"search": "quick", "budget": None} if plan.search == "none" or plan.budget == 0 else {}
        for _ in range(MAX_REPAIRS):
            trial = diagnosis.trial or comparison.first
            if comparison.samples.is_new(trial):
                self._failed.append(trial)
            given = self._original.samples.as_given.candidate
            graph = relaid(self._repaired(comparison, trial, diagnosis), given.inputs | given.outputs)
            if has_fixed_draws(graph):
                raise _NoFixError(REGION_IS_RANDOM)
            if diagnosis.is_rounding and was_quantized and not quantized_nodes(graph):
                raise _NoFixError(needs_all_wide("the reference's outputs"))
            progress.say("verifying the repaired model")
            is_invalid = diagnosis.verdict == "invalid"
            pair = with_graph(comparison.samples.as_given, "candidate", graph, is_invalid=is_invalid)
            comparison = self._original.of(pair, seed, **search)
            diagnosis = comparison.run(self._failed)
            tried = 0
            if diagnosis.agrees and comparison.samples.source == "generated":
                tried, comparison = len(comparison.coverage.variations), self._original.of(pair, seed + 1, **search)
                diagnosis = comparison.run(self._failed)
            elif diagnosis.agrees:
                diagnosis = comparison.searched_again(seed + 1)
            if diagnosis.agrees:
                return Cure(comparison, tried + comparison.coverage.samples + len(comparison.coverage.variations))
            if _edits(diagnosis):
                nodes = [node.label for each in diagnosis.explanations for node in each.nodes.get("candidate", ())]
                self.remarks.append(further_fault(nodes))
            elif not diagnosis.is_rounding:
                break
        record_verification(explanations, passed=False)
        reason = say(diagnosis.explanations[0].evidence) if diagnosis.explanations else diagnosis.summary()
        raise _NoFixError(still_fails(reason))

    def _repaired(self, comparison: Comparison, trial: Trial, diagnosis: Diagnosis) -> Graph:
        """Apply the explanations' edits. Where rounding is all there is, fit bad ranges or widen a few regions."""
        candidate, edits = comparison.samples.pair.candidate.onnx, _edits(diagnosis)
        assert candidate
        is_calibration = any(each.cause == "calibration" for each in diagnosis.explanations)
        if diagnosis.is_rounding and comparison.plan.scoring.requirements and not is_calibration:
            edits = []  # which regions to widen is for the requirements to say
        if edits and (graph := applied(candidate.graph, edits)):
            self.kept_wide += [node for each in diagnosis.explanations for node in each.kept_wide]
            return graph
        if edits or not (diagnosis.agrees or diagnosis.is_rounding or is_calibration):
            raise _NoFixError(NODES_DO_NOT_FIT if edits else _fix_elsewhere(diagnosis))
        replay = diagnosis.replay or Experiments(trial).replay()
        if not (replay and reduced_kind(comparison.samples.pair) and can_rank(replay.replayer)):
            raise _NoFixError(NOTHING_TO_WIDEN)
        if not replay.replayer.traced.onnx:
            raise _NoFixError(NEEDS_FLOAT_NODES)
        plan, replayer = comparison.plan, replay.replayer
        split = Split.of((trial.given and comparison.measured_trials()) or [trial], plan.scoring)
        if is_calibration and (graph := self._refitted(replayer, split)):
            return graph
        if plan.scoring.requirements and not plan.tolerance:
            ranked = Experiments(split.fitting[0]).replay() or replay
            target, met = listing(plan.scoring.requirements), meet_requirements(ranked.replayer, split)
        else:
            rescue = Rescue.run_on(plan.tolerance, comparison.samples, trial, replayer)
            target, met = rescue.target, rescue.met(self._original.samples.pair.candidate)
        if not met:
            raise _NoFixError(needs_all_wide(target))
        self.advice = met.advice
        self.remarks.append(met.account)
        self.kept_wide += met.kept_wide
        return met.graph

    def _refitted(self, replayer: Replayer, split: Split) -> Graph | None:
        """Fit the bad ranges, if that helps: at first to some of the samples, and in a later round to all."""
        fitting, held_out = (split.trials, []) if self.refit else (split.fitting, split.held_out)
        ranges = survey(replayer, fitting)
        bad = [grid for grid, each in ranges.items() if each.is_bad]
        graph = refitted(replayer, ranges, bad)
        if not bad or not error_left(replayer.replayed, graph, fitting) < 1:
            return None
        unseen = split.scorecard(outputs_on(replayer, graph, held_out)).quality() if held_out else None
        self._fitted.update(ranges[grid].tensor for grid in bad)
        self.refit = ranges_fitted(len(self._fitted), unseen)
        return graph


def _edits(diagnosis: Diagnosis) -> list[Edit]:
    return [edit for each in diagnosis.explanations for edit in each.edits]


# What the report says

USE_THE_WRITTEN_MODEL = "use the model that was written"
USE_THE_CALL = "use the model that was written, or the call that made it"
IN_SEVERAL_FILES = "the candidate is put together from several files, so give --fix the name of a new folder"
REGION_IS_RANDOM = "the faulty region draws random numbers"
NEEDS_FLOAT_NODES = "layers are widened with the reference's own nodes, so give a float32 ONNX export as the reference"
NOTHING_TO_WIDEN = "the candidate rounds no more than the reference, so no region can be widened"
NODES_DO_NOT_FIT = "the reference's nodes do not fit into the candidate"


def nothing_to_fix(can_widen: bool) -> str:
    return sentences(no_model("there is nothing to fix"), can_widen and "--require, --atol or --rtol sets a target.")


def fix_elsewhere(fixes: Collection[str]) -> str:
    return f"the fix is no edit to the candidate's graph, but: {'; '.join(fixes)}" if fixes else "no fix is known"


def still_fails(reason: str) -> str:
    return f"the repaired model still fails the comparison. {reason.rstrip('.')}"


def needs_all_wide(target: str) -> str:
    return f"only the reference, with every region in float32, reaches {target}"


def further_fault(nodes: Iterable[str]) -> str:
    return f"Further inputs showed a fault at {listing(nodes)}, which is repaired too."


def model_written(files: Iterable[Path], before: int, after: int, inputs: int) -> str:
    wrote = f"Wrote {listing(files)}: {count(after, 'node')}, where the candidate has {before:,}."
    return f"{wrote} Verified against the reference on {count(inputs, 'input')}, fresh ones among them."


def folder_written(folder: Path, files: list[str]) -> str:
    return f"Wrote {folder}, with {listing(files)} repaired. Verified by comparing that folder with the reference."


def ranges_fitted(ranges: int, held_out: Quality | None) -> str:
    return f"It has {count(ranges, 'range')} fitted to your inputs. {on_unseen(held_out)}"


def of_the_recipe(recipe: Recipe, error: float | None, *, is_written: bool) -> str:
    """`error` is that of the tool's model; None unless it has passed."""
    reader = "The reader gave it two thirds of your samples." if recipe.is_calibrated else None
    if error is None:
        return sentences(
            "Not verified: the call below leaves the same nodes alone, but gave no reduced model that passes.", reader
        )
    outcome = "made this model" if is_written else "made another model that passes"
    return sentences(
        f"ONNX Runtime's own tool {outcome}, with a relative L2 error of {error:.2g}, by the call below.", reader
    )

"""Does a fresh export agree: as it was made, with a newer opset, or by the other exporter? Then that is the fix."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from onnxparity import progress
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.problem import Problem, has_a_module, hypothesis
from onnxparity.causes.pytorch.example import another_example, other_runs
from onnxparity.errors import RunError, UsageError
from onnxparity.evidence.examine import passes
from onnxparity.findings import Role
from onnxparity.graph import Graph
from onnxparity.graph.draws import has_fixed_draws
from onnxparity.graph.edit import with_names
from onnxparity.graph.load import load_model
from onnxparity.graph.model import random_nodes
from onnxparity.limits import MAX_EXPORTED_BYTES
from onnxparity.repair.fixes import reconfigured
from onnxparity.sides.pytorch import ModuleRun
from onnxparity.sides.side import GraphRun, OnnxSide
from onnxparity.wording import listing

_log = logging.getLogger(__name__)

_OF_THE_EXPORT = ("export-mistranslation", "frozen-by-tracing")
_NEWER_OPSETS = (18, 20)
"""The first that both exporters write, and the last that the legacy one does."""
_OTHER_INPUTS = 3
"""On which a fresh export must agree too: one of other sizes, and two of other values."""
_SAY_WHAT_TO_EXPORT = ("cached_value", "export_stops_early")
"""Kinds of evidence whose own fix amounts to a fresh export, and is the more telling."""


@hypothesis("export-mistranslation", has_a_module)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """Give the faults of an export the fix that an experiment supports, or else say what was tried in vain."""
    trial = problem.trial
    unfixed = [each for each in found if each.cause in _OF_THE_EXPORT and not each.fixes]
    if not (unfixed and problem.samples and trial.graph_runs):
        return found
    (run,), wrong = trial.graph_runs, []
    # A fresh export would draw other numbers than the module is given.
    if run.graph.weight_bytes > MAX_EXPORTED_BYTES or has_fixed_draws(run.graph) or random_nodes(run.graph):
        return found
    # An export could pass on its own example merely by freezing it.
    if not (example := another_example(trial)):
        return found
    for attempt, settings in enumerate(_settings(run.graph)):
        if not (side := _exported(example, run, *settings)):
            continue
        fresh = trial.with_side(run.role, side)
        # The example may share a frozen value with the failing input, as when it is that input twice over.
        others = (fresh.pair.run(each.sample, given=False) for each in islice(other_runs(trial), _OTHER_INPUTS))
        if all(passes(each, problem.tolerance) for each in chain([fresh], others)):
            advice = export_with(*settings) if attempt else export_again(example.side.version(), *settings)
            return [_with_fix(each, advice, run.role, side, is_as_before=not attempt) for each in found]
        wrong.append(export_settings(*settings))
    if wrong and unfixed[0].cause == "export-mistranslation":
        unfixed[0].details.append(fresh_exports_differ(wrong))
    return found


def _with_fix(found: Explanation, advice: str, role: Role, fresh: OnnxSide, *, is_as_before: bool) -> Explanation:
    keeps_its_own = is_as_before and found.evidence.kind in _SAY_WHAT_TO_EXPORT
    return replace(found, advice=found.advice if keeps_its_own else advice, fixes=[reconfigured(role, lambda _: fresh)])


def _settings(graph: Graph) -> Iterator[tuple[bool, int]]:
    """Yield `dynamo` and the opset: as the file was exported, with a newer opset, and for the other exporter."""
    dynamo = any(key.startswith("pkg.torch.onnx") for node in graph.nodes for key in node.metadata)
    opset = graph.opsets[""]
    yield dynamo, opset
    yield from [(dynamo, newer) for newer in _NEWER_OPSETS if newer > opset and not dynamo][:1]
    yield not dynamo, min(max(opset, _NEWER_OPSETS[0]), _NEWER_OPSETS[-1])


def _exported(example: ModuleRun, like: GraphRun, dynamo: bool, opset: int) -> OnnxSide | None:
    """Export the module with the names and the dynamic axes of the user's file; None if the exporter fails."""
    progress.say(f"exporting again with {export_settings(dynamo, opset)}")
    side, path = like.side, like.engine.workspace.new_path(".onnx")
    shared = {own: like.inputs[name] for name, own in example.inputs.items() if name in like.inputs}
    shapes = {own: side.inputs[theirs].shape or () for own, theirs in shared.items()}
    axes = {own: [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)] for own, shape in shapes.items()}
    names = {own: like.names[name] for name, own in example.names.items()}
    # The legacy exporter refuses some names that it gives itself, such as "12", so they are put in afterwards.
    outputs = {f"output~{place}": names.get(own, f"{own}~unpaired") for place, own in enumerate(example.side.outputs)}
    inputs = {own: (theirs, axes[own]) for own, theirs in shared.items()}
    try:
        example.side.export(
            example.feeds, path=str(path), inputs=inputs, outputs=[*outputs], dynamo=dynamo, opset=opset
        )
        fresh = _with_outputs_renamed(OnnxSide.of(side.name, load_model(path), path, side.engine), outputs)
    except (RunError, UsageError) as error:
        _log.debug("the export with dynamo=%s and opset %d fails: %s", dynamo, opset, error)
        return None
    is_whole = fresh.inputs.keys() == set(like.inputs.values()) and fresh.outputs.keys() >= set(like.names.values())
    return fresh if is_whole else None


def _with_outputs_renamed(side: OnnxSide, names: dict[str, str]) -> OnnxSide:
    in_the_way = {name: f"{name}~inner" for name in names.values() if name not in side.inputs}
    return side.reloaded(side.model, with_names(side.graph, in_the_way | names))


# What the report says


def export_settings(dynamo: bool, opset: int) -> str:
    return f"dynamo={dynamo}, opset_version={opset}"


def export_with(dynamo: bool, opset: int) -> str:
    return f"export with {export_settings(dynamo, opset)}"


def export_again(version: str, dynamo: bool, opset: int) -> str:
    return f"export this module again, with {version} ({export_settings(dynamo, opset)})"


def fresh_exports_differ(settings: Iterable[str]) -> str:
    return f"A fresh export differs too, with {listing(f'({each})' for each in settings)}."

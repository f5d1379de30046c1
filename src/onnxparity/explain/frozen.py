"""Something of the export's example input is built into the graph.

The evidence is a second input, on which the sides agree: between the two, the module takes another path, reads
another value out of a tensor, or meets another size where the graph holds the first as a constant.
"""

from onnxparity.explain.finding import finding_in
from onnxparity.findings import Finding
from onnxparity.locate.modules import Blame, common_module, is_within
from onnxparity.locate.region import Region
from onnxparity.trial.module_run import ModuleRun, Operation

_RETRACE = "or export with dynamo=True and dynamic_shapes"


def explain(region: Region, place: Blame, run: ModuleRun, agreeing: ModuleRun) -> tuple[Finding, Blame] | None:
    whole = run.graph
    own = [run.operation_of(node) for node in region.base.graph.nodes]
    sources = [run.operation_of(whole.producer[name]) for name in region.base.graph.inputs if name in whole.producer]
    readers = [run.operation_of(node) for node in whole.readers.get(region.base.output, ())]
    latest = max(sources, key=lambda operation: operation.index, default=None)
    last = max((operation.index for operation in (*own, *readers[:1])), default=len(run.operations))
    ours: list[Operation] = []
    theirs: list[Operation] = []
    # The fork may also lie just before the region, as when a loop ends early and the graph goes on.
    for operations, start in (([*own, latest] if latest else [], latest.index if latest else 0), (own, 0)):
        scope = common_module([operation.module for operation in operations] or [place.module])
        ours, theirs = ([each for each in side.operations if is_within(each.module, scope)] for side in (run, agreeing))
        if (fork := _fork(ours, theirs)) and start <= fork.operations[0].index <= last:
            summary = (
                "The module takes one path here, and another on an input that agrees. The graph has only that other."
            )
            fix = "replace the Python branch or loop by torch.where or torch.cond, or export torch.jit.script(module)"
            return finding_in(region, "frozen-by-tracing", summary, fix), fork
    first = min((operation.index for operation in place.operations), default=last)
    for one, other in zip(ours, theirs, strict=False):
        if (
            one.readout != other.readout
            and is_within(one.module, place.module)
            and one.index <= last
            and (one.index > first or one.module == place.module)
        ):
            summary = (
                f"The module reads a tensor with {one.name.strip('_')}(), and the graph keeps the example's value."
            )
            return finding_in(region, "frozen-by-tracing", summary, "keep the value in a tensor"), Blame(
                one.module, [one]
            )
    is_resized = any(value.shape != agreeing.feeds[name].shape for name, value in run.feeds.items())
    if is_resized and (sizes := _frozen_sizes(region, place, ours, theirs)):
        summary = f"A size of {sizes[0]} is a constant of the graph, where the module has {sizes[1]} on this input."
        return finding_in(
            region, "frozen-by-tracing", summary, f"take the size from tensor.shape without int() or len(), {_RETRACE}"
        ), place
    return None


def _fork(ours: list[Operation], theirs: list[Operation]) -> Blame | None:
    """Where the two calls stop doing the same things to the same values."""
    makers = [{name: operation for operation in side for name in operation.outputs} for side in (ours, theirs)]
    same_value: dict[str, str] = {}
    for index in range(max(len(ours), len(theirs))):
        pair = [side[index] for side in (ours, theirs) if index < len(side)]
        if len(pair) == 1 or (pair[0].name, pair[0].module, len(pair[0].outputs)) != (
            pair[1].name,
            pair[1].module,
            len(pair[1].outputs),
        ):
            # One of the two may have left the module that holds the branch, so the deeper of them tells.
            before = ours[max(index - 1, 0)]
            module = max((common_module([before.module, each.module]) for each in pair), key=len)
            return Blame(module, [before])
        one, other = pair
        differing = [
            (mine, its)
            for mine, its in zip(one.reads, other.reads, strict=False)
            if mine in same_value and same_value[mine] != its
        ]
        if differing or len(one.reads) != len(other.reads):
            sources = [
                side[name].module
                for names in differing
                for side, name in zip(makers, names, strict=True)
                if name in side
            ]
            return Blame(common_module([one.module, *sources]), [one])
        same_value |= zip(one.outputs, other.outputs, strict=True)
    return None


def _frozen_sizes(
    region: Region, place: Blame, ours: list[Operation], theirs: list[Operation]
) -> tuple[int, int] | None:
    """A size of the agreeing input that the graph's piece holds, and the size that the module has now."""
    constants = region.subject.graph.used_constants.values()
    held = {
        int(number)
        for constant in constants
        if constant.dtype.kind == "i" and constant.size <= 8
        for number in constant.array().flat
    }
    held.update(size for constant in constants for size in constant.shape)
    read = {name for operation in place.operations for name in (*operation.reads, *operation.outputs)}
    changed = {
        (was, now)
        for one, other in zip(ours, theirs, strict=False)
        if read.intersection(one.outputs)
        for shapes in zip(other.shapes, one.shapes, strict=False)
        for was, now in zip(*shapes, strict=False)
        if was != now
    }
    # A 1 is in any graph, so it counts only where the graph fails on the other size.
    return min(
        ((was, now) for was, now in changed if was in held and (was > 1 or region.gap is None or region.gap.mismatch)),
        default=None,
    )

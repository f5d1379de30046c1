"""Something of the export's example input is built into the graph.

The evidence is a second input, on which the sides agree. Between the two, the module takes another path, reads
another value out of a tensor, passes another number, or meets another size where the graph holds the first.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from onnxparity.causes.finding import finding_in
from onnxparity.findings import Finding
from onnxparity.localize.region import Region
from onnxparity.sides.pytorch.blame import REARRANGING, Blame, common_module, is_within
from onnxparity.sides.pytorch.run import ModuleRun, Operation

_USE_SHAPE = "take the size from tensor.shape without int() or len(), or export with dynamo=True and dynamic_shapes"

Evidence = tuple[str, str, Blame]
"""What changed, the fix, and where."""


def explain(region: Region, place: Blame, run: ModuleRun, agreeing: ModuleRun) -> tuple[Finding, Blame] | None:
    contrast = _Contrast(region, place, run, agreeing)
    experiments = [contrast.other_path, contrast.other_readout]
    # On inputs of one shape, sizes that differ come from the data, and so may a mistranslation's error.
    if any(value.shape != agreeing.feeds[name].shape for name, value in run.feeds.items()):
        experiments += [contrast.other_number, contrast.other_size]
    for experiment in experiments:
        for summary, fix, where in experiment():
            return finding_in(region, "frozen-by-tracing", summary, fix), where
    return None


@dataclass
class _Contrast:
    region: Region
    place: Blame
    run: ModuleRun
    agreeing: ModuleRun

    def __post_init__(self) -> None:
        piece, whole = self.region.base.graph, self.run.graph
        self.own = [self.run.operation_of(node) for node in piece.nodes]
        sources = [self.run.operation_of(whole.producer[name]) for name in piece.inputs if name in whole.producer]
        self.source = max(sources, key=lambda operation: operation.index, default=None)
        readers = [self.run.operation_of(node) for node in whole.readers.get(self.region.base.output, ())]
        self.end = max((operation.index for operation in (*self.own, *readers[:1])), default=len(self.run.operations))
        self.scope = common_module([operation.module for operation in self.own] or [self.place.module])

    def within(self, scope: str) -> list[list[Operation]]:
        return [
            [each for each in side.operations if is_within(each.module, scope)] for side in (self.run, self.agreeing)
        ]

    def counterparts(self) -> Iterator[tuple[Operation, Operation]]:
        pairs = zip(*self.within(self.scope), strict=False)
        return ((one, other) for one, other in pairs if one.name == other.name and one.index <= self.end)

    def other_path(self) -> Iterator[Evidence]:
        # The fork may lie just before the region, as when a loop ends early and the graph goes on.
        wider = common_module([self.scope, self.source.module if self.source else ""])
        for scope, start in ((wider, self.source.index if self.source else 0), (self.scope, 0)):
            if (fork := self.fork(*self.within(scope))) and start <= fork.operations[0].index <= self.end:
                summary = "The module takes another path here than on an input that agrees. The graph has only one."
                yield (
                    summary,
                    "replace the Python branch or loop by torch.where or torch.cond, or script the module",
                    fork,
                )

    def fork(self, ours: list[Operation], theirs: list[Operation]) -> Blame | None:
        """Where the two calls stop doing the same things to the same values."""
        makers = [{name: operation for operation in side for name in operation.outputs} for side in (ours, theirs)]
        same_value: dict[str, str] = {}
        for index in range(max(len(ours), len(theirs))):
            if [*map(_kind, ours[index : index + 1])] != [*map(_kind, theirs[index : index + 1])]:
                return self.branching_module(ours, theirs, index)
            one, other = ours[index], theirs[index]
            reads = list(zip(one.reads, other.reads, strict=False))
            differing = [names for names in reads if same_value.get(names[0], names[1]) != names[1]]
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

    def branching_module(self, ours: list[Operation], theirs: list[Operation], index: int) -> Blame | None:
        """The innermost module that both calls entered, and in which they did different things."""
        both = set(self.run.modules_called).intersection(self.agreeing.modules_called)
        around = [each.module for side in (ours, theirs) for each in side[max(index - 1, 0) : index + 1]]
        enclosing = {".".join(path.split(".")[:depth]) for path in around for depth in range(path.count(".") + 2)}
        for module in sorted(enclosing & (both | {""}), key=len, reverse=True):
            one, other = ([_kind(each) for each in side if is_within(each.module, module)] for side in (ours, theirs))
            if one != other and ours:
                nearby = ours[max(index - 1, 0) : index + 1]
                return Blame(module, [next((each for each in nearby if is_within(each.module, module)), nearby[0])])
        return None

    def other_readout(self) -> Iterator[Evidence]:
        first = min((operation.index for operation in self.place.operations), default=self.end)
        for one, other in self.counterparts():
            is_near = one.module == self.place.module or (
                is_within(one.module, self.place.module) and one.index > first
            )
            if one.readout != other.readout and is_near:
                summary = (
                    f"The module reads a tensor with {one.name.strip('_')}, and the graph keeps the example's value."
                )
                yield summary, "keep the value in a tensor, and use detach() for data", Blame(one.module, [one])

    def other_number(self) -> Iterator[Evidence]:
        for one, other in self.counterparts():
            # The sizes that a view is given change with any input, and are usually exported as they should be.
            if one in self.own and one.name not in REARRANGING and repr(one.numbers) != repr(other.numbers):
                summary = f"{one.name} is given {one.numbers} here, and {other.numbers} on an input that agrees."
                yield summary, _USE_SHAPE, Blame(one.module, [one])

    def other_size(self) -> Iterator[Evidence]:
        constants = self.region.subject.graph.used_constants.values()
        small = [constant for constant in constants if constant.dtype.kind == "i" and constant.size <= 8]
        held = {int(number) for constant in small for number in constant.array().flat}
        held.update(size for constant in constants for size in constant.shape)
        if self.region.gap and not self.region.gap.mismatch:  # a 1 is in any graph, so it takes a wrong shape to count
            held.discard(1)
        touched = {name for operation in self.place.operations for name in (*operation.reads, *operation.outputs)}
        for one, other in zip(
            *self.within(common_module([self.scope, self.source.module if self.source else ""])), strict=False
        ):
            for shapes in zip(other.shapes, one.shapes, strict=False) if touched.intersection(one.outputs) else ():
                was_rank, rank = map(len, shapes)
                if rank != was_rank:
                    summary = f"The result of {one.name} has rank {rank} here, and the graph is built for {was_rank}."
                    yield (
                        summary,
                        "name the axes to remove, so that a size of 1 keeps its axis",
                        Blame(one.module, [one]),
                    )
                for was, now in zip(*shapes, strict=False):
                    if was != now and was in held:
                        summary = (
                            f"A size of {was} is a constant of the graph, where the module has {now} on this input."
                        )
                        yield summary, _USE_SHAPE, self.place


def _kind(operation: Operation) -> tuple[str, str, int]:
    return operation.name, operation.module, len(operation.outputs)

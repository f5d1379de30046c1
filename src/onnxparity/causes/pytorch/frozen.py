"""Something of the export's example input is built into the graph.

The evidence is a second input, on which the sides agree. Between the two, the module takes another path, reads
another value out of a tensor, passes another number, or meets another size where the graph holds the first.
Where no such input is found, the evidence is a constant of the graph that stands for a value which the input changes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, product

import numpy as np

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem, has_a_module, hypothesis
from onnxparity.causes.pytorch.blame import REARRANGING, Blame, blame, common_module, is_within, module_trace
from onnxparity.causes.pytorch.example import agreeing_run, other_runs, small_integers
from onnxparity.evidence.replay.region import Region
from onnxparity.findings import Statement
from onnxparity.graph import Constant
from onnxparity.graph.edit import with_constants
from onnxparity.inputs.axes import dynamic_axes, resized
from onnxparity.report.statement import statement
from onnxparity.sides.pytorch import ModuleTrace, Operation, Outline
from onnxparity.sides.trial import Trial
from onnxparity.tensors.values import Array, cast, same_bits

_MAKING_TENSORS = ("as_tensor", "code outside PyTorch", "tensor")
_MOST_CONSTANTS, _MOST_OTHER_INPUTS = 24, 4
"""That are tried for one region. They cap the cost, since each takes a run."""

_Sign = tuple[Statement, str, Blame]
"""What changed, the advice, and where."""


@hypothesis("frozen-by-tracing", has_a_module)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region by a path, a value or a size that the export froze."""
    run = module_trace(region)
    signs = chain(_beside_an_agreeing_input(region, run, problem.trial), _held_as_constant(region, run, problem.trial))
    for shown, advice, place in signs:
        return of_region(region, "frozen-by-tracing", shown, advice, source=place.source_in(run))
    return None


def _beside_an_agreeing_input(region: Region, run: ModuleTrace, trial: Trial) -> Iterator[_Sign]:
    if not (agreeing := agreeing_run(region, trial)):
        return
    contrast = _Contrast(region, blame(region, run), run, agreeing.outline())
    signs = [contrast.other_path(), contrast.other_readout()]
    # On inputs of one shape, sizes that differ come from the data, and so may a mistranslation's error.
    if any(value.shape != agreeing.feeds[name].shape for name, value in run.feeds.items()):
        sizes = [contrast.other_number(), contrast.other_size(), contrast.same_size(trial)]
        signs = [contrast.cached_value(), *signs, *sizes]
    yield from chain(*signs)


def _held_as_constant(region: Region, run: ModuleTrace, trial: Trial) -> Iterator[_Sign]:
    """Yield a sign if a value from Python fixes the region in place of a constant, and changes with the input."""
    if not (fixing := next(_fixing_operations(region, run), None)):
        return
    for other in (each.record() for each in islice(other_runs(trial), _MOST_OTHER_INPUTS)):
        contrast = _Contrast(region, blame(region, run), run, other)
        for same in (theirs for ours, theirs in contrast.counterparts() if ours is fixing):
            ours, theirs = _from_python(fixing, run), _from_python(same, other)
            if len(ours) != len(theirs) or not all(map(same_bits, ours, theirs)):
                yield from contrast.other_readout()
                yield frozen_operand(fixing.spoken), USE_SHAPE, Blame(fixing.module, [fixing])


def _fixing_operations(region: Region, run: ModuleTrace) -> Iterator[Operation]:
    graph, operations = region.replayed.graph, map(run.operation_of, region.traced.graph.nodes)
    guesses = (
        (operation, name, cast(value, constant.dtype).reshape(constant.shape))
        for operation in operations
        for value, (name, constant) in product(_from_python(operation, run), graph.used_constants.items())
        if value.size == constant.size and operation.name not in REARRANGING
    )
    for operation, name, value in islice(guesses, _MOST_CONSTANTS):
        if region.is_fixed_by(region.replayed.result_of(with_constants(graph, {name: Constant.of(value)}))):
            yield operation


def _from_python(operation: Operation, run: ModuleTrace) -> list[Array]:
    """List the numbers that an operation is given, or the tensor that it makes from an array or a list."""
    if operation.name in _MAKING_TENSORS:
        return [run.values[name] for name in operation.outputs if name in run.values]
    return [np.asarray(number) for number in operation.numbers]


@dataclass
class _Contrast:
    """The module's call on the failing input, beside its call on one that agrees."""

    region: Region
    place: Blame
    run: ModuleTrace
    agreeing: Outline

    def __post_init__(self) -> None:
        piece, whole = self.region.traced.graph, self.run.graph
        self.own = [self.run.operation_of(node) for node in piece.nodes]
        sources = [self.run.operation_of(whole.producer[name]) for name in piece.inputs if name in whole.producer]
        self.source = max(sources, key=lambda operation: operation.index, default=None)
        readers = [self.run.operation_of(node) for node in whole.readers.get(self.region.traced.output, ())]
        self.end = max((operation.index for operation in (*self.own, *readers[:1])), default=len(self.run.operations))
        self.scope = common_module([operation.module for operation in self.own] or [self.place.module])
        self.wider = common_module([self.scope, self.source.module if self.source else ""])

    def within(self, scope: str) -> list[list[Operation]]:
        runs = self.run, self.agreeing
        return [[each for each in run.operations if is_within(each.module, scope)] for run in runs]

    def counterparts(self) -> Iterator[tuple[Operation, Operation]]:
        pairs = zip(*self.within(self.scope), strict=False)
        return ((one, other) for one, other in pairs if one.name == other.name and one.index <= self.end)

    def cached_value(self) -> Iterator[_Sign]:
        """Yield a sign if a second call skips some of the region's work, and reads what the first one stored."""
        second = self.run.under(earlier_calls=(self.run.feeds,))
        if second.failure:
            return
        later = [each for each in second.outline().operations if is_within(each.module, self.scope)]
        known = {name for node in self.run.graph.nodes for name in self.run.operation_of(node).stored}
        skipped = {each.name for each in self.own}.difference(each.name for each in later)
        for name in (name for each in later for name in each.stored if skipped and name not in known):
            yield cached_value(name), rebuild_the_cache(name), self.place

    def other_path(self) -> Iterator[_Sign]:
        """Yield a sign if the two calls take different paths in or just before the region."""
        # The fork may lie just before the region, as when a loop ends early and the graph goes on.
        for scope, start in ((self.wider, self.source.index if self.source else 0), (self.scope, 0)):
            if (fork := self.fork(*self.within(scope))) and start <= fork.operations[0].index <= self.end:
                yield other_path(), TRACEABLE_BRANCH, fork

    def fork(self, ours: list[Operation], theirs: list[Operation]) -> Blame | None:
        """Find where the two calls stop doing the same things to the same values."""
        makers = [{name: operation for operation in side for name in operation.outputs} for side in (ours, theirs)]
        same_value: dict[str, str] = {}
        for index in range(max(len(ours), len(theirs))):
            if [*map(_kind, ours[index : index + 1])] != [*map(_kind, theirs[index : index + 1])]:
                return self.branching_module(ours, theirs, index)
            one, other = ours[index], theirs[index]
            reads = list(zip(one.reads, other.reads, strict=False))
            differing = [names for names in reads if same_value.get(names[0], names[1]) != names[1]]
            if differing or len(one.reads) != len(other.reads):
                pairs = (pair for names in differing for pair in zip(makers, names, strict=True))
                sources = [side[name].module for side, name in pairs if name in side]
                return Blame(self.chooser(one.module, common_module([one.module, *sources]), same_value), [one])
            same_value |= zip(one.outputs, other.outputs, strict=True)
        return None

    def chooser(self, reader: str, outermost: str, same_value: dict[str, str]) -> str:
        """Find the module that chose another operand: the innermost one that both calls gave the same arguments."""
        while reader != outermost:
            ours, theirs = (run.modules_called.get(reader) for run in (self.run, self.agreeing))
            if ours and [same_value.get(name, name) for name in ours] == theirs:
                break
            reader = reader.rpartition(".")[0]
        return reader

    def branching_module(self, ours: list[Operation], theirs: list[Operation], index: int) -> Blame | None:
        """Find the innermost module that both calls entered, and in which they did different things."""
        both = set(self.run.modules_called).intersection(self.agreeing.modules_called)
        around = [each.module for side in (ours, theirs) for each in side[max(index - 1, 0) : index + 1]]
        enclosing = {".".join(path.split(".")[:depth]) for path in around for depth in range(path.count(".") + 2)}
        for module in sorted(enclosing & (both | {""}), key=len, reverse=True):
            one, other = ([_kind(each) for each in side if is_within(each.module, module)] for side in (ours, theirs))
            if one != other and ours:
                nearby = ours[max(index - 1, 0) : index + 1]
                return Blame(module, [next((each for each in nearby if is_within(each.module, module)), nearby[0])])
        return None

    def other_readout(self) -> Iterator[_Sign]:
        """Yield a sign for each tensor whose content the two calls hand to Python with different values."""
        first = min((operation.index for operation in self.place.operations), default=self.end)
        for one, other in self.counterparts():
            is_later_inside = is_within(one.module, self.place.module) and one.index > first
            is_near = one.module == self.place.module or is_later_inside
            if one.readout != other.readout and is_near:
                yield frozen_value(one.name.strip("_")), KEEP_THE_TENSOR, Blame(one.module, [one])

    def other_number(self) -> Iterator[_Sign]:
        """Yield a sign for each of the region's operations to which the two calls pass different numbers."""
        for one, other in self.counterparts():
            # The sizes that a view is given change with any input, and are usually exported as they should be.
            if one in self.own and one.name not in REARRANGING and repr(one.numbers) != repr(other.numbers):
                shown = frozen_argument(one.name, one.numbers, other.numbers)
                yield shown, USE_SHAPE, Blame(one.module, [one])

    def other_size(self) -> Iterator[_Sign]:
        """Yield a sign for each rank that differs, and each size where the graph holds the agreeing call's."""
        graph, gap = self.region.replayed.graph, self.region.gap()
        held = small_integers(graph) | {size for constant in graph.used_constants.values() for size in constant.shape}
        if gap and not gap.mismatch:  # a 1 is in any graph, so it takes a wrong shape to count
            held.discard(1)
        touched = {name for operation in self.place.operations for name in (*operation.reads, *operation.outputs)}
        for one, other in zip(*self.within(self.wider), strict=False):
            if _kind(one) != _kind(other):  # from here on, the calls are out of step
                return
            for shapes in zip(other.shapes, one.shapes, strict=False) if touched.intersection(one.outputs) else ():
                was_rank, rank = map(len, shapes)
                if rank != was_rank:
                    yield frozen_rank(one.name, rank, was_rank), NAME_THE_AXES, Blame(one.module, [one])
                for was, now in zip(*shapes, strict=False):
                    if was != now and was in held:
                        yield frozen_size(now, was), USE_SHAPE, self.place

    def same_size(self, trial: Trial) -> Iterator[_Sign]:
        """Yield a sign if the graph's result has another size than the module's, and keeps it as the input grows."""
        replayed, ours, theirs = self.region.replayed, _shape(self.region.expected), _shape(self.region.actual)
        grown = trial.sample
        for axis in dynamic_axes(trial.pair.wanted, grown):
            grown = resized(grown, axis, 2 * axis.size)
        again = replayed.run.rerun(grown).onnx if len(ours) == len(theirs) and ours != theirs else None
        later = _shape(again.trace().values.get(replayed.output)) if again else ()
        agreeing = {size for each in self.within(self.scope)[1] for shape in each.shapes for size in shape}
        for now, was, still in zip(ours, theirs, later, strict=False):
            if now != was == still and was in agreeing:
                yield frozen_size(now, was), USE_SHAPE, self.place


def _kind(operation: Operation) -> tuple[str, str, int]:
    return operation.name, operation.module, len(operation.outputs)


def _shape(value: object) -> tuple[int, ...]:
    return getattr(value, "shape", ())


# What the report says

TRACEABLE_BRANCH = "replace the Python branch or loop by torch.where or torch.cond, or script the module"
KEEP_THE_TENSOR = "compute with the tensor itself, not with item(), float(), numpy() or .data"
USE_SHAPE = "take the size from tensor.shape, without int() or len()"
NAME_THE_AXES = "name the axes to remove, so that a size of 1 keeps its axis"


@statement
def cached_value(name: str) -> str:
    return f'The module keeps "{name}" between calls. The graph holds it as a constant, made for another input size.'


@statement
def other_path() -> str:
    return "The module takes another path here than on an input that agrees. The graph has only one."


@statement
def frozen_value(operation: str) -> str:
    return f"The module turns a tensor into a Python value with {operation}, so the graph has it as a constant."


@statement
def frozen_argument(operation: str, here: Sequence[float], agreeing: Sequence[float]) -> str:
    return f"{operation} is given {here} here, and {agreeing} on an input that agrees."


@statement
def frozen_operand(operation: str) -> str:
    return f"{operation} is given a value that changes with the input, and the graph has a constant in its place."


@statement
def frozen_rank(operation: str, here: int, exported: int) -> str:
    return f"The result of {operation} has rank {here} here, and the graph is built for {exported}."


@statement
def frozen_size(here: int, exported: int) -> str:
    return f"A size of {exported} is a constant of the graph, where the module has {here} on this input."


def rebuild_the_cache(name: str) -> str:
    return f'export a module that has not been called yet, so that the graph computes "{name}"'

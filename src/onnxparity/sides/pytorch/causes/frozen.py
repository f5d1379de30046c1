"""Something of the export's example input is built into the graph.

The evidence is a second input, on which the sides agree. Between the two, the module takes another path, reads
another value out of a tensor, passes another number, or meets another size where the graph holds the first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem
from onnxparity.findings import Statement
from onnxparity.graph import Graph
from onnxparity.localize.region import Region, small_constants
from onnxparity.noise.allowance import Allowance
from onnxparity.report import advice, evidence
from onnxparity.scenarios.axes import dynamic_axes, resized
from onnxparity.scenarios.generate import Hints
from onnxparity.scenarios.roles import Roles
from onnxparity.scenarios.vary import Variations
from onnxparity.sides.pytorch.causes.blame import REARRANGING, Blame, blame, common_module, is_within
from onnxparity.sides.pytorch.run import ModuleRun, ModuleTrace, Operation, Outline, module_runs
from onnxparity.tensors.values import Values
from onnxparity.trial import Trial

_MOST_TRIES = 16
"""How many inputs are tried to find one on which the sides agree. It caps the cost, since each runs both sides."""

_Sign = tuple[Statement, str, Blame]
"""What changed, the fix, and where."""


def in_region(region: Region, problem: Problem) -> Explanation | None:
    """Explain a region by a path, a value or a size that the export froze."""
    if not isinstance(run := region.base.run, ModuleTrace) or not (agreeing := _agreeing(region, problem.trial)):
        return None
    contrast = _Contrast(region, blame(region, run), run, agreeing.outline())
    experiments = [contrast.other_path, contrast.other_readout]
    # On inputs of one shape, sizes that differ come from the data, and so may a mistranslation's error.
    if any(value.shape != agreeing.feeds[name].shape for name, value in run.feeds.items()):
        experiments += [contrast.other_number, contrast.other_size]
    for experiment in experiments:
        for shown, fix, place in experiment():
            return of_region(region, "frozen-by-tracing", shown, fix, source=place.source_in(run))
    return None


_agreeing_runs: WeakKeyDictionary[Trial, ModuleRun | None] = WeakKeyDictionary()
"""Kept for the trial's other regions, since each try runs both sides."""


def _agreeing(region: Region, trial: Trial) -> ModuleRun | None:
    """Find the module's run on an input on which the sides agree."""
    if trial not in _agreeing_runs:
        tries = (trial.pair.run(sample, given=False) for sample in islice(_guesses(region, trial), _MOST_TRIES))
        found = trial.origin or next(filter(_agrees, tries), None)
        _agreeing_runs[trial] = module_runs(found.runs)[0] if found else None
    return _agreeing_runs[trial]


def _guesses(region: Region, trial: Trial) -> Iterator[Values]:
    """Guess at the example that the model was exported with: first by the sizes that the graph holds."""
    sample, wanted = trial.sample, trial.pair.wanted
    # A 1 is in any graph. The upper bound and the four sizes for each axis cap the cost.
    sizes = {size for size in _small_integers(region.subject.graph) if 1 < size <= 4096}
    for axis in dynamic_axes(wanted, sample):
        yield from (resized(sample, axis, size) for size in sorted(sizes - {axis.size})[:4])
    yield from (variation.sample for variation in Variations(sample, wanted, Roles(), Hints(), 0).gentler())


def _small_integers(graph: Graph) -> set[int]:
    integers = [constant for constant in small_constants(graph).values() if constant.dtype.kind == "i"]
    return {int(number) for constant in integers for number in constant.array().flat}


def _agrees(trial: Trial) -> bool:
    return not trial.has_failed() and Allowance.assumed(trial.reference.outputs).admits(trial.candidate.outputs)


@dataclass
class _Contrast:
    """The module's call on the failing input, beside its call on one that agrees."""

    region: Region
    place: Blame
    run: ModuleTrace
    agreeing: Outline

    def __post_init__(self) -> None:
        piece, whole = self.region.base.graph, self.run.graph
        self.own = [self.run.operation_of(node) for node in piece.nodes]
        sources = [self.run.operation_of(whole.producer[name]) for name in piece.inputs if name in whole.producer]
        self.source = max(sources, key=lambda operation: operation.index, default=None)
        readers = [self.run.operation_of(node) for node in whole.readers.get(self.region.base.output, ())]
        self.end = max((operation.index for operation in (*self.own, *readers[:1])), default=len(self.run.operations))
        self.scope = common_module([operation.module for operation in self.own] or [self.place.module])
        self.wider = common_module([self.scope, self.source.module if self.source else ""])

    def within(self, scope: str) -> list[list[Operation]]:
        runs = self.run, self.agreeing
        return [[each for each in run.operations if is_within(each.module, scope)] for run in runs]

    def counterparts(self) -> Iterator[tuple[Operation, Operation]]:
        pairs = zip(*self.within(self.scope), strict=False)
        return ((one, other) for one, other in pairs if one.name == other.name and one.index <= self.end)

    def other_path(self) -> Iterator[_Sign]:
        """Yield a sign if the two calls take different paths in or just before the region."""
        # The fork may lie just before the region, as when a loop ends early and the graph goes on.
        for scope, start in ((self.wider, self.source.index if self.source else 0), (self.scope, 0)):
            if (fork := self.fork(*self.within(scope))) and start <= fork.operations[0].index <= self.end:
                yield evidence.other_path(), advice.TRACEABLE_BRANCH, fork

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
                yield evidence.frozen_value(one.name.strip("_")), advice.KEEP_THE_TENSOR, Blame(one.module, [one])

    def other_number(self) -> Iterator[_Sign]:
        """Yield a sign for each of the region's operations to which the two calls pass different numbers."""
        for one, other in self.counterparts():
            # The sizes that a view is given change with any input, and are usually exported as they should be.
            if one in self.own and one.name not in REARRANGING and repr(one.numbers) != repr(other.numbers):
                shown = evidence.frozen_argument(one.name, one.numbers, other.numbers)
                yield shown, advice.USE_SHAPE, Blame(one.module, [one])

    def other_size(self) -> Iterator[_Sign]:
        """Yield a sign for each rank that differs, and each size where the graph holds the agreeing call's."""
        graph, gap = self.region.subject.graph, self.region.gap()
        held = _small_integers(graph) | {size for constant in graph.used_constants.values() for size in constant.shape}
        if gap and not gap.mismatch:  # a 1 is in any graph, so it takes a wrong shape to count
            held.discard(1)
        touched = {name for operation in self.place.operations for name in (*operation.reads, *operation.outputs)}
        for one, other in zip(*self.within(self.wider), strict=False):
            for shapes in zip(other.shapes, one.shapes, strict=False) if touched.intersection(one.outputs) else ():
                was_rank, rank = map(len, shapes)
                if rank != was_rank:
                    yield evidence.frozen_rank(one.name, rank, was_rank), advice.NAME_THE_AXES, Blame(one.module, [one])
                for was, now in zip(*shapes, strict=False):
                    if was != now and was in held:
                        yield evidence.frozen_size(now, was), advice.USE_SHAPE, self.place


def _kind(operation: Operation) -> tuple[str, str, int]:
    return operation.name, operation.module, len(operation.outputs)

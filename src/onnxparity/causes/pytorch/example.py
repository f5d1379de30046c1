"""Guessing at the example that a module was exported with, from an input on which the export fails."""

import math
from collections.abc import Iterator
from functools import partial, reduce
from itertools import chain, combinations, islice, product
from weakref import WeakKeyDictionary

import numpy as np

from onnxparity.evidence.replay.region import Region, small_constants
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.graph import Graph
from onnxparity.inputs.axes import Axis, dynamic_axes, resized
from onnxparity.inputs.generate import Hints
from onnxparity.inputs.roles import Roles
from onnxparity.inputs.vary import Variations
from onnxparity.sides.pytorch import ModuleRun, ModuleTrace, module_runs
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import relative_error
from onnxparity.tensors.values import Values, flatten

_MOST_SIZES, _MOST_VARIATIONS = 20, 12
"""How many inputs of other sizes, and how many others, are tried. They cap the cost, since each runs both sides."""
_MOST_BYTES = 1 << 26
"""Of a grown input with its outputs. Any size in a graph may be guessed for the batch, and would fill the memory."""
_FAR_BETTER = 0.01
"""From one input to another, the error of one fault seldom varies a hundredfold."""
_LARGEST = 4096
"""The largest size that is tried, for the same reason."""

_Sizes = dict[Axis, float]
_agreeing: WeakKeyDictionary[Trial, ModuleRun | None] = WeakKeyDictionary()
"""Kept for the trial's other regions."""


def agreeing_run(region: Region, trial: Trial) -> ModuleRun | None:
    """Find the module's run on an input on which the sides agree."""
    if trial not in _agreeing:
        samples = chain(_other_sizes(region, trial), _variations(trial, trial.sample))
        # Unlike a loop's variable, these let go of each trial before they run the next.
        others = map(partial(trial.pair.run, given=False), samples)
        found = trial.origin or next(filter(partial(_agrees, failing=trial), others), None)
        _agreeing[trial] = module_runs(found.runs)[0] if found else None
    return _agreeing[trial]


def another_example(trial: Trial) -> ModuleRun | None:
    """Find the module's run on another input: one that agrees, or else one of other sizes or values."""
    return _agreeing.get(trial) or next(other_runs(trial), None)


def other_runs(trial: Trial) -> Iterator[ModuleRun]:
    """Run the module on an input of other sizes, and then on inputs of other values."""
    (run,), axes = module_runs(trial.runs), dynamic_axes(trial.pair.wanted, trial.sample)
    if small := _within_the_budget(trial):
        samples = chain([small], _variations(trial, small))
    else:
        doubled = _resized(trial.sample, {axis: 2 * axis.size for axis in axes})
        samples = chain([doubled] if axes else [], _variations(trial, trial.sample))
    return (each for each in map(run.rerun, samples) if isinstance(each, ModuleRun) and not each.failure)


def _within_the_budget(trial: Trial) -> Values | None:
    """Where memory is tight, cut the sample down until its inner values fit, since an exporter holds them all at once.

    None if that is not needed, or the module takes no such input.
    """
    (run,), workspaces = module_runs(trial.runs), (each.engine.workspace for each in trial.graph_runs)
    if not (workspace := next((each for each in workspaces if each.mappings.is_tight), None)):
        return None
    sizes = {axis: axis.size for axis in dynamic_axes(trial.pair.wanted, trial.sample)}
    inner_bytes, small = sum(value.nbytes for value in dict.values(run.record().values)), None
    # An export takes a size of 1 for fixed, so halving stops at 2.
    while inner_bytes > workspace.window_bytes and max(sizes.values(), default=0) >= 4:
        sizes[max(sizes, key=sizes.__getitem__)] //= 2
        inner_bytes //= 2
        if run.rerun(smaller := _resized(trial.sample, sizes)).failure:
            break
        small = smaller
    return small


def small_integers(graph: Graph) -> set[int]:
    integers = [constant for constant in small_constants(graph).values() if constant.dtype.kind == "i"]
    return {int(number) for constant in integers for number in constant.array().flat}


def _agrees(trial: Trial, failing: Trial) -> bool:
    """Say whether the sides agree, and far better than on the failing input: a slight fault may merely show less."""
    if trial.has_failed() or not Allowance.assumed(trial.reference.outputs).admits(trial.candidate.outputs):
        return False
    return failing.has_failed() or _error(trial) < _FAR_BETTER * _error(failing)


def _error(trial: Trial) -> float:
    return relative_error(trial.reference.outputs, trial.candidate.outputs)


def _variations(trial: Trial, sample: Values) -> Iterator[Values]:
    variations = Variations(sample, trial.pair.wanted, Roles(), Hints(), 0)
    return (each.sample for each in islice(chain(variations.gentler(), variations.quick()), _MOST_VARIATIONS))


def _other_sizes(region: Region, trial: Trial) -> Iterator[Values]:
    """Resize the sample so that the module might meet the sizes that the graph holds."""
    axes = dynamic_axes(trial.pair.wanted, trial.sample)
    # A 1 is in any graph.
    held = sorted(size for size in small_integers(region.replayed.graph) if size > 1)[:4]
    guesses: Iterator[_Sizes] = chain(
        (sizes for contrast in _contrasts(region) for sizes in _to_match(contrast, axes)),
        ({axis: size} for axis, size in product(axes, held)),
        (dict.fromkeys(two, size) for two in combinations(axes, 2) for size in (two[0].size, two[1].size, *held)),
    )
    whole = (sizes for sizes in guesses if all(abs(size - round(size)) < 1e-3 for size in sizes.values()))
    changes = (tuple((axis, round(size)) for axis, size in each.items() if round(size) != axis.size) for each in whole)
    allowed = [each for each in dict.fromkeys(changes) if each and all(0 < size <= _LARGEST for _, size in each)]
    (run,) = module_runs(trial.runs)
    weight = sum(array.nbytes for values in (trial.sample, run.outputs) for array in flatten(values).values())
    growths = {each: math.prod(size / max(axis.size, 1) for axis, size in each) for each in allowed}
    allowed = [each for each in allowed if growths[each] <= 1 or weight * growths[each] <= _MOST_BYTES]
    return (_resized(trial.sample, dict(sizes)) for sizes in allowed[:_MOST_SIZES])


def _contrasts(region: Region) -> Iterator[list[tuple[float, float]]]:
    """Yield what the module meets beside what the graph has in its place: the sizes of two shapes, or two numbers."""
    run, graph = region.traced.run, region.replayed.graph
    assert isinstance(run, ModuleTrace)
    names = (*region.traced.graph.inputs, *region.traced.graph.producer)
    met = dict.fromkeys(np.shape(region.values[name]) for name in names if name in region.values)
    shapes = [(np.shape(region.expected), region.actual.shape)] if isinstance(region.actual, np.ndarray) else []
    shapes += product(met, dict.fromkeys(constant.shape for constant in graph.used_constants.values()))
    for ours, theirs in shapes:
        # From the last axis on, as they are broadcast.
        sizes = [(one, other) for one, other in zip(ours[::-1], theirs[::-1], strict=False) if 1 != other != one > 0]
        if len(sizes) in (1, 2):
            yield sizes[::-1]
    numbers = set(run.numbers_in(region.traced.graph))
    scalars = {constant.array().item() for constant in graph.used_constants.values() if constant.size == 1}
    yield from ([pair] for pair in product(sorted(numbers), sorted(scalars)) if 0 < min(pair) < max(pair) < math.inf)


def _to_match(contrast: list[tuple[float, float]], axes: list[Axis]) -> Iterator[_Sizes]:
    """Yield sizes that would turn the module's numbers into the graph's, if those follow the axes."""
    ratios = [held / met for met, held in contrast]
    for chosen in combinations(axes, len(ratios)):
        yield {axis: axis.size * ratio for axis, ratio in zip(chosen, ratios, strict=True)}
        yield {axis: axis.size + held - met for axis, (met, held) in zip(chosen, contrast, strict=True)}
    # One number may follow both sides of a picture, or its area if that was a square.
    for one, other in combinations(axes, 2) if len(ratios) == 1 else ():
        yield {one: one.size * ratios[0], other: other.size * ratios[0]}
        yield dict.fromkeys((one, other), math.sqrt(one.size * other.size * ratios[0]))


def _resized(sample: Values, sizes: dict[Axis, int]) -> Values:
    return reduce(lambda changed, item: resized(changed, *item), sizes.items(), sample)

"""Pairing the calls of two runs of a program, as far as both take the same path."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxparity.commands.app.program import ProgramRun
from onnxparity.findings import Signal
from onnxparity.recordings.calls import Calls
from onnxparity.recordings.manifest import Call, Tensors
from onnxparity.sides.trial import is_cache
from onnxparity.tensors.distance import plainly_close, signal_of
from onnxparity.tensors.files import checksum
from onnxparity.tensors.values import Array, Values, flatten, holds_floats, precise, same_bits, sample

_LIKENESS_VALUES = 64
"""Of each input, by which the calls of several threads find each other."""


@dataclass(frozen=True)
class Twins:
    """One call in both runs. What is kept of it is a few figures, since all the calls' tensors may not fit."""

    ours: Call
    theirs: Call
    has_same_inputs: bool
    has_close_inputs: bool
    input_error: float
    """Over the spread, of the input for which that is largest."""
    errors: dict[str, float]
    """The same for each output; infinite where that is no number."""
    signals: dict[str, Signal]
    """Of each float output."""

    @cached_property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)


@dataclass(frozen=True)
class Parting:
    """The call from which on two runs cannot be held against each other."""

    call: Call
    how: str
    is_choice: bool = False
    """Whether it is fed other integers, such as another token."""


def twins_of(
    ours: ProgramRun, theirs: ProgramRun, files: Collection[str], *, with_outputs: bool = True
) -> tuple[list[Twins], Parting | None]:
    """Pair the calls of these files, in the order of the first run."""
    both = {file: (ours.calls_of(file), theirs.calls_of(file)) for file in files}
    partners = {file: _partners(*calls) for file, calls in both.items()}
    made = {file: [_made(calls) for calls in each] for file, each in both.items()}
    found: list[Twins] = []
    for call in (call for call in ours.manifest.calls if call.model in both):
        if twin := partners[call.model].get(call.id):
            paired = _paired(call, twin, *both[call.model], with_outputs=with_outputs)
            if isinstance(paired, Parting):
                return found, paired
            found.append(paired)
        elif int(call.id) >= made[call.model][1] or call.model not in theirs.manifest.kept_one_in:
            return found, Parting(call, "that call is not made")
    more = (both[file][1].calls[-1] for file, (before, after) in made.items() if after > before)
    others = (call for call in theirs.manifest.calls if call.model not in ours.manifest.models)
    return found, next((Parting(call, "that call is new") for call in (*more, *others)), None)


def _made(calls: Calls) -> int:
    """Count the calls that the program made, of which the last is always kept."""
    return max((int(call.id) + 1 for call in calls), default=0)


def _partners(ours: Calls, theirs: Calls) -> dict[int | str, Call]:
    """Pair by id or, where threads take their turns by chance, each call with the nearest inputs."""
    has_threads = any(len({call.thread for call in each}) > 1 for each in (ours, theirs))
    if not has_threads or any(each.model in each.manifest.kept_one_in for each in (ours, theirs)):
        return {call.id: call for call in theirs}
    waiting: dict[object, list[tuple[Call, Array]]] = defaultdict(list)
    for call, kind, values in _likenesses(theirs):
        waiting[kind].append((call, values))
    partners = {}
    for call, kind, values in _likenesses(ours):
        if alike := waiting[kind]:
            distances = np.abs(np.stack([others for _, others in alike]) - values).sum(axis=1)
            partners[call.id] = alike.pop(int(distances.argmin()))[0]
    return partners


def _likenesses(calls: Calls) -> Iterator[tuple[Call, object, Array]]:
    """Give for each call what its twin must share, and a few of its floats, each input's on one scale."""
    for call in calls:
        inputs = dict(sorted(_inputs(calls, call).items()))
        floats = {name: each for name, each in inputs.items() if holds_floats(each)}
        others = checksum({name: each for name, each in inputs.items() if name not in floats})
        few = [np.nan_to_num(precise(sample(each, _LIKENESS_VALUES)).ravel()) for each in floats.values()]
        values = np.concatenate([np.zeros(0), *(np.sign(each) * np.log1p(np.abs(each)) for each in few)])
        yield call, (others, *((name, each.shape) for name, each in floats.items())), values


def _inputs(calls: Calls, call: Call) -> dict[str, Array]:
    return flatten(calls.read(_without_caches(call.inputs, call)))


def answers(calls: Calls, call: Call) -> Values:
    return calls.read(_without_caches(call.outputs, call))


def _without_caches(tensors: Tensors, call: Call) -> Tensors:
    """Leave out a decoder's caches. They are large, and show in its logits."""
    is_decoder = any("logits" in name for name in call.outputs)
    return {name: each for name, each in tensors.items() if not (is_decoder and is_cache(name))}


def _paired(call: Call, twin: Call, ours: Calls, theirs: Calls, *, with_outputs: bool) -> Twins | Parting:
    expected, actual = _inputs(ours, call), _inputs(theirs, twin)
    if expected.keys() != actual.keys() or call.outputs.keys() != twin.outputs.keys():
        return Parting(call, "it has other inputs or outputs")
    if list(call.outputs) != list(twin.outputs):
        return Parting(call, "its outputs come in another order")
    differing = [name for name, each in expected.items() if not same_bits(each, actual[name])]
    for name in differing:
        if expected[name].shape != actual[name].shape:
            return Parting(call, f'its input "{name}" has another shape')
        if not holds_floats(expected[name]):
            return Parting(call, f'its input "{name}" has other values', is_choice=True)
    input_error = max((signal_of(expected[name], actual[name]).error_to_spread for name in differing), default=0.0)
    is_close = all(plainly_close(expected[name], actual[name]) for name in differing)
    is_same = not differing and not any(map(is_cache, call.inputs))
    if not with_outputs:
        return Twins(call, twin, is_same, is_close, input_error, {}, {})
    results, others = flatten(answers(ours, call)), flatten(answers(theirs, twin))
    fitting = {name: each for name, each in results.items() if name in others and each.shape == others[name].shape}
    signals = {name: signal_of(each, others[name]) for name, each in fitting.items() if holds_floats(each)}
    errors = dict.fromkeys(results, math.inf)
    for name, each in fitting.items():
        if same_bits(each, others[name]):
            errors[name] = 0.0
        elif name in signals and (np.isfinite(each) == np.isfinite(others[name])).all():
            errors[name] = signals[name].error_to_spread
    return Twins(call, twin, is_same, is_close, input_error, errors, signals)

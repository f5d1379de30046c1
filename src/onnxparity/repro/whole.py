"""The reproduction of a fault that takes a whole side to show, such as a module's or a server's: the smallest call."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx

from onnxparity import progress
from onnxparity.causes.explanation import Explanation, OtherBatch
from onnxparity.evidence.rounding.allowance import Allowance, Tolerance
from onnxparity.evidence.rounding.model import noise_model
from onnxparity.findings import Role
from onnxparity.inputs.axes import dynamic_axes, resized
from onnxparity.policy import FLOAT_CEILING, MOST
from onnxparity.report.statement import say
from onnxparity.repro.script import Reproduction, feeds_text
from onnxparity.repro.symptom import Sighting, Symptom
from onnxparity.sides.parts import Call
from onnxparity.sides.side import Run
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import signal_of
from onnxparity.tensors.values import Values, holds_floats, precise


def smallest_trial(trial: Trial, shows: Callable[[Trial], bool]) -> Trial:
    """Shorten each dynamic axis of the sample, as far as `shows` still finds the fault."""
    if any(side.recording for side in trial.pair.sides):  # which stands for its own input only
        return trial
    for name in [axis.name for axis in dynamic_axes(trial.pair.wanted, trial.sample)]:
        progress.say(f"shrinking: the axis {name}")
        # An axis is looked up again, since the one before may have changed its size.
        axes = [axis for axis in dynamic_axes(trial.pair.wanted, trial.sample) if axis.name == name]
        # A few small sizes, the smallest first, cap the cost: each runs both sides.
        samples = [resized(trial.sample, axis, size) for axis in axes for size in (1, 2, 4, 16) if size < axis.size]
        trial = next(filter(shows, (trial.pair.run(sample, given=trial.given) for sample in samples)), trial)
    return trial


def of_whole_sides(
    trial: Trial, fault: Explanation, tolerance: Tolerance | None, timeout: float
) -> Iterator[Reproduction]:
    """Give reproductions that run both sides; failing that, with one side's answer stored."""
    if not all(isinstance(value, np.ndarray) for value in trial.sample.values()):
        return
    if fault.other_batch:
        yield from _of_two_batches(getattr(trial, fault.at_fault), trial.sample, fault.other_batch, timeout)
        return
    if not (sighting := _sighting(trial, fault, tolerance)):
        return
    inputs, output = dict(trial.sample), list(trial.pair.outputs)[sighting.output]
    runs = [run for run in trial.runs if sighting.results or run.role == sighting.symptom.role]
    calls = {run.role: call for run in runs if (call := _call(run, "", inputs, output))}
    models = _live_models(runs)
    recorded = {run.role: Call(f"result = stored[{run.role!r}]", "its stored answer") for run in runs}
    choices = [calls, *({role: calls[role]} for role in reversed(calls))] if len(calls) == 2 else [calls]
    for live in filter(None, choices):
        stored: Values = {role: result for role, result in sighting.results.items() if role not in live}
        yield Reproduction(recorded | live, inputs, sighting, timeout, models, stored)


def _sighting(trial: Trial, fault: Explanation, tolerance: Tolerance | None) -> Sighting | None:
    if fault.cause == "invalid-model" and fault.at_fault != "unknown":
        return Sighting(Symptom("invalid", fault.at_fault, say(fault.evidence)))
    for run in reversed(trial.runs):
        if run.failure:
            return Sighting(Symptom("fails", run.role, f"{run.failure.how}: {run.failure}"))
    expected, actual = trial.reference.outputs, trial.candidate.outputs
    is_steady = fault.cause not in ("nondeterminism", "hidden-state")
    allowance = noise_model(trial).declared().centred_on(expected) if is_steady else Allowance.assumed(expected)
    for index, name in enumerate(trial.pair.outputs):
        if not isinstance(expected[name], np.ndarray) or not isinstance(actual[name], np.ndarray):
            continue
        if tolerance and tolerance.is_exceeded({name: expected[name]}, actual):
            results: dict[Role, np.ndarray] = {"reference": expected[name], "candidate": actual[name]}
            allowed = tolerance.atol + tolerance.rtol * np.abs(np.nan_to_num(precise(expected[name])))
            return Sighting(Symptom("values"), index, results, allowed)
        if sighting := Sighting.of(allowance, name, actual[name], index):
            return sighting
        # Rounding that ruins an output is within the allowance, so the ceiling has to tell.
        if fault.cause == "precision" and holds_floats(expected[name]):
            signal = signal_of(expected[name], actual[name], trial.padding)
            if signal.error_to_spread > FLOAT_CEILING:
                results = {"reference": expected[name], "candidate": actual[name]}
                bound = max(FLOAT_CEILING * signal.spread, signal.noise / 2)
                return Sighting(Symptom("values"), index, results, np.full(expected[name].shape, bound))
    return _within_the_allowance(trial) if fault.gap and any(side.layouts for side in trial.pair.sides) else None


def _within_the_allowance(trial: Trial) -> Sighting | None:
    """Tell a region's fault by the outputs, though a wide allowance admits them. It makes most of their error."""
    for index, name in enumerate(trial.pair.outputs):
        expected, actual = (run.outputs[name] for run in trial.runs)
        if holds_floats(expected) and holds_floats(actual) and (error := np.abs(actual - expected).max(initial=0)):
            results: dict[Role, np.ndarray] = {"reference": expected, "candidate": actual}
            return Sighting(Symptom("values"), index, results, np.full(expected.shape, MOST * error))
    return None


def _call(run: Run, prefix: str, inputs: Values, output: str) -> Call | None:
    """Write the call on the arrays in `inputs` that have this prefix. Those of earlier calls are added to it."""

    def text_of(feeds: Values) -> str:
        if feeds is run.feeds:
            return feeds_text({own: (prefix + name, feeds[own].dtype) for name, own in run.inputs.items()}, inputs)
        inputs.update({f"earlier/{name}": value for name, value in feeds.items()})
        return feeds_text({name: (f"earlier/{name}", value.dtype) for name, value in feeds.items()}, inputs)

    return run.side.script(run, run.names[output], text_of)


def _live_models(runs: list[Run]) -> dict[Role, onnx.ModelProto]:
    """Give the models that have no file for the script to open."""
    sides = {run.role: run.side.onnx for run in runs if run.side.onnx and not run.side.onnx.file}
    return {role: side.model.as_written(lambda weight: weight.inline()) for role, side in sides.items()}


def _of_two_batches(run: Run, sample: Values, other: OtherBatch, timeout: float) -> Iterator[Reproduction]:
    if other.output not in run.names:
        return
    inputs = sample | {f"other/{name}": value for name, value in other.sample.items()}
    second = run.rerun(other.sample)
    sides: dict[Role, tuple[Run, str, list[int]]] = {
        "reference": (second, "other/", list(other.places.values())),
        "candidate": (run, "", list(other.places)),
    }
    calls, results = {}, {}
    for role, (each, prefix, rows) in sides.items():
        if not (call := _call(each, prefix, inputs, other.output)):
            return
        calls[role] = replace(call, code=f"{call.code}\nresult = np.take(result, {rows}, axis={other.axis})")
        results[role] = np.take(each.outputs[other.output], rows, other.axis)
    if sighting := Sighting.of(Allowance.assumed({"": results["reference"]}), "", results["candidate"], 0):
        yield Reproduction(calls, inputs, sighting, timeout, _live_models([run]), remarks=[TWO_BATCHES])


# What the report says

TWO_BATCHES = "Both sides are one model, on the same rows in two different batches."

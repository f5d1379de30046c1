"""The reproduction of a fault that takes a whole side to show, such as a module's or a server's: the smallest call."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from onnxparity import progress
from onnxparity.causes.located import Located, OtherBatch
from onnxparity.findings import Role
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.model import noise_model
from onnxparity.policy import FLOAT_CEILING
from onnxparity.scenarios.axes import dynamic_axes, resized
from onnxparity.shrink.calls import engine_call, feeds_text, module_call, server_call
from onnxparity.shrink.script import Call, Reproduction
from onnxparity.shrink.symptom import Sighting, Symptom
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.pytorch.side import ModuleSide
from onnxparity.sides.recording import Recording
from onnxparity.sides.run import Run
from onnxparity.sides.serving.side import ServerSide
from onnxparity.tensors.spread import signal_of
from onnxparity.tensors.values import Values, holds_floats, precise
from onnxparity.trial import Trial, run_of
from onnxparity.verdict.tolerance import Tolerance


def smallest_trial(trial: Trial, shows: Callable[[Trial], bool]) -> Trial:
    if any(isinstance(run.side, Recording) for run in trial.runs):  # which stands for its own input only
        return trial
    for name in [axis.name for axis in dynamic_axes(trial.pair.wanted, trial.sample)]:
        progress.say(f"shrinking: the axis {name}")
        # An axis is looked up again, since the one before may have changed its size.
        axes = [axis for axis in dynamic_axes(trial.pair.wanted, trial.sample) if axis.name == name]
        samples = [resized(trial.sample, axis, size) for axis in axes for size in (1, 2, 4, 16) if size < axis.size]
        trial = next(filter(shows, [Trial(trial.pair, sample, given=trial.given) for sample in samples]), trial)
    return trial


def of_whole_sides(
    trial: Trial, finding: Located, tolerance: Tolerance | None, timeout: float
) -> Iterator[Reproduction]:
    """With both sides run; failing that, with one side's answer stored."""
    if not all(isinstance(value, np.ndarray) for value in trial.sample.values()):
        return
    if finding.other_batch:
        yield from _of_two_batches(getattr(trial, finding.at_fault), trial.sample, finding.other_batch, timeout)
        return
    if not (sighting := _sighting(trial, finding, tolerance)):
        return
    inputs, output = dict(trial.sample), list(trial.pair.outputs)[sighting.output]
    runs = [run for run in trial.runs if sighting.results or run.role == sighting.symptom.role]
    calls = {run.role: call for run in runs if (call := _call(run, "", inputs, output))}
    models = {
        run.role: run.side.model.as_written(lambda weight: weight.inline())
        for run in runs
        if isinstance(run.side, OnnxSide) and not run.side.file
    }
    recorded = {run.role: Call(f"result = stored[{run.role!r}]", "its stored answer") for run in runs}
    choices = [calls, *({role: calls[role]} for role in reversed(calls))] if len(calls) == 2 else [calls]
    for live in filter(None, choices):
        stored: Values = {role: result for role, result in sighting.results.items() if role not in live}
        yield Reproduction(recorded | live, inputs, sighting, timeout, models, stored)


def _sighting(trial: Trial, finding: Located, tolerance: Tolerance | None) -> Sighting | None:
    if finding.cause == "invalid-model" and finding.at_fault != "unknown":
        return Sighting(Symptom("invalid", finding.at_fault, finding.summary))
    for run in reversed(trial.runs):
        if run.failure:
            return Sighting(Symptom("fails", run.role, f"{run.failure.how}: {run.failure}"))
    expected, actual = trial.reference.outputs, trial.candidate.outputs
    is_steady = finding.cause not in ("nondeterminism", "hidden-state")
    allowance = noise_model(trial).declared().centred_on(expected) if is_steady else Allowance.assumed(expected)
    for index, name in enumerate(trial.pair.outputs):
        if not isinstance(expected[name], np.ndarray) or not isinstance(actual[name], np.ndarray):
            continue
        if tolerance and tolerance.is_exceeded({name: expected[name]}, actual):
            results: dict[Role, np.ndarray] = {"reference": expected[name], "candidate": actual[name]}
            return Sighting(
                Symptom("values"),
                index,
                results,
                tolerance.atol + tolerance.rtol * np.abs(np.nan_to_num(precise(expected[name]))),
            )
        if sighting := Sighting.of(allowance, name, actual[name], index):
            return sighting
        # Rounding that ruins an output is within the allowance, so the ceiling has to tell.
        if finding.cause == "precision" and holds_floats(expected[name]):
            signal = signal_of(expected[name], actual[name], trial.sample)
            if signal.error_to_spread > FLOAT_CEILING:
                results = {"reference": expected[name], "candidate": actual[name]}
                bound = max(FLOAT_CEILING * signal.spread, signal.noise / 2)
                return Sighting(Symptom("values"), index, results, np.full(expected[name].shape, bound))
    return None


def _call(run: Run, prefix: str, inputs: Values, output: str) -> Call | None:
    """On the arrays in `inputs` whose names have this prefix. Those of earlier calls are added to it."""
    side, own_output = run.side, run.names[output]
    feeds = feeds_text({own: (prefix + name, run.feeds[own].dtype) for name, own in run.inputs.items()}, inputs)
    position = list(side.outputs).index(own_output)
    if isinstance(side, OnnxSide):
        path = repr(str(side.file)) if side.file else f'str(HERE / "{run.role}.onnx")'
        return engine_call(side.engine, path, feeds, position)
    if isinstance(side, ServerSide):
        return server_call(side, feeds, run.feeds, own_output)
    if not isinstance(side, ModuleSide):
        return None
    calls = []
    for earlier in side.conditions.earlier_calls:
        inputs |= {f"earlier/{name}": value for name, value in earlier.items()}
        calls.append(feeds_text({name: (f"earlier/{name}", value.dtype) for name, value in earlier.items()}, inputs))
    return module_call(side, [*calls, feeds], position)


def _of_two_batches(run: Run, sample: Values, other: OtherBatch, timeout: float) -> Iterator[Reproduction]:
    if other.output not in run.names:
        return
    inputs = sample | {f"other/{name}": value for name, value in other.sample.items()}
    second = run_of(run.role, run.side, other.sample, run.inputs, run.names)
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
        side = run.side
        is_live = isinstance(side, OnnxSide) and not side.file
        models = {run.role: side.model.as_written(lambda weight: weight.inline())} if is_live else {}  # type: ignore[attr-defined]
        remark = "Both sides are one model, on the same rows in two different batches."
        yield Reproduction(calls, inputs, sighting, timeout, models, remarks=[remark])

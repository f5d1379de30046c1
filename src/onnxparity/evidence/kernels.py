"""What it costs the outputs where an audit finds kernels that do not compute what their nodes specify."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.evidence.proof.pair import ReducedPair
from onnxparity.evidence.replay.optimizer import optimizes
from onnxparity.findings import Signal
from onnxparity.sides.engine import Engine
from onnxparity.sides.side import GraphRun
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import signals_of
from onnxparity.tensors.values import Values, flatten

Errors = dict[str, Signal]


def errors_of(trials: Iterable[Trial], pair: ReducedPair, answer: Callable[[GraphRun], Values]) -> Errors:
    """Add up each output's error with `answer(run)` in the replayed side's place. Raises `RunError` if that does."""
    errors: Errors = defaultdict(Signal)
    for trial in trials:
        traced, replayed = pair.runs(trial)
        for name, signal in signals_of(flatten(traced.outputs), flatten(answer(replayed)), trial.padding).items():
            errors[name] += signal
    return dict(errors)


def on_engine(engine: Engine) -> Callable[[GraphRun], Values]:
    return lambda run: run.overlaid(run.side.run_once(engine, run.feeds))


def is_clearly_worse(error: Signal, than: Signal) -> bool:
    """Say whether an error exceeds another by more than two correct roundings differ. A few values differ by more."""
    factor = max(policy.CLEARLY_WORSE, policy.BY_CHANCE ** (-1 / max(error.count, 1)))
    return not error.noise <= factor * than.noise


@dataclass(frozen=True)
class KernelCost:
    """The outputs that are clearly worse as the side runs than with its optimizations off."""

    trials: list[Trial]
    as_run: Errors
    unfused: Errors

    @property
    def harmed(self) -> list[str]:
        """Those that lose more than floats may. What a kernel gets wrong is no rounding of a grid."""
        return [
            name
            for name, error in self.as_run.items()
            if not math.sqrt(error.error_to_spread**2 - self.unfused[name].error_to_spread ** 2) <= policy.FLOAT_CEILING
        ]

    def is_removed(self, pair: ReducedPair, answer: Callable[[GraphRun], Values]) -> bool:
        """Say whether other answers are clearly better in each of these outputs, and as good as the unfused ones."""
        try:
            errors = errors_of(self.trials, pair, answer)
        except RunError:
            return False
        return all(
            name in errors
            and is_clearly_worse(error, errors[name])
            and not is_clearly_worse(errors[name], self.unfused[name])
            for name, error in self.as_run.items()
        )


def cost_of_fusing(trials: list[Trial], pair: ReducedPair) -> KernelCost | None:
    """Run the replayed side with its optimizations off. None if that is no better than exact integer products."""
    engine = pair.runs(trials[0])[1].engine
    if engine.runtime.as_written is None or not optimizes(engine):
        return None
    try:
        as_run, unfused = (
            errors_of(trials, pair, each) for each in (lambda run: run.outputs, on_engine(engine.unoptimized()))
        )
    except RunError:
        return None
    steady = as_run.keys() & unfused.keys() - set(pair.chosen_outputs)
    worse = {name: each for name, each in as_run.items() if name in steady and is_clearly_worse(each, unfused[name])}
    cost, exact = KernelCost(trials, worse, unfused), engine.runtime.exact_integers
    if not worse or (
        exact and pair.quantized_outputs and cost.is_removed(pair, on_engine(engine.with_options(**exact)))
    ):
        return None
    return cost

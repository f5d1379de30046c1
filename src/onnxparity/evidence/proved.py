"""An input's error explained with no estimate of noise: the graph is proved, and it has run as it is written."""

import logging
from collections.abc import Callable
from functools import partial

from onnxparity import policy
from onnxparity.errors import RunError
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.kernels import errors_of, on_engine
from onnxparity.evidence.proof.audit import Audit
from onnxparity.evidence.proof.pair import ReducedPair
from onnxparity.evidence.replay.optimizer import optimizes
from onnxparity.evidence.signal_to_noise import erasures
from onnxparity.sides.side import GraphRun
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import identical, signals_of
from onnxparity.tensors.values import Values, flatten, is_finite
from onnxparity.verdict.record import Entry

_log = logging.getLogger(__name__)


def is_rounding_or_clipping(experiments: Experiments, entry: Entry) -> bool:
    """Say whether the proof and the audit leave nothing else to explain an entry's errors."""
    pair = experiments.reduced()
    if not (pair and pair.is_proved and all(_is_plain(entry, name, pair) for name in entry.answers)):
        return False
    if not (audit := experiments.audit()):
        return False
    try:
        doubt = _doubt(experiments.trial, pair, audit)
    except RunError as error:
        doubt = str(error)
    _log.debug("%s: %s", entry.name, doubt or "the graph is proved, and its kernels are audited")
    return doubt is None


def clips_much(experiments: Experiments) -> bool:
    """Say whether, on an input that was audited, the ends of the ranges cost far more than their steps."""
    pair, audit = experiments.reduced(), experiments.audit()
    if not (pair and audit and audit.clips):
        return False
    try:
        return not _is_within(policy.LIMIT, experiments.trial, pair, partial(pair.auditor.plain_outputs, clips=False))
    except RunError:
        return True


def _is_within(factor: float, trial: Trial, pair: ReducedPair, answer: Callable[[GraphRun], Values]) -> bool:
    """Say whether each output's error is within a factor of the one that it has in another answer."""
    replayed = pair.runs(trial)[1]
    if not is_finite(outputs := answer(replayed)) and is_finite(replayed.outputs):
        return False
    ours, theirs = (errors_of([trial], pair, each) for each in (lambda run: run.outputs, lambda _: outputs))
    most = {name: max(factor * each.error_to_spread, policy.NEGLIGIBLE) for name, each in theirs.items()}
    return all(each.error_to_spread <= most.get(name, 0) for name, each in ours.items())


def _is_plain(entry: Entry, name: str, pair: ReducedPair) -> bool:
    """Say whether an output's error is a number and, but for a grid's, under its ceiling."""
    answer = entry.answers[name]
    is_bearable = answer.error_to_spread <= policy.FLOAT_CEILING or name in pair.quantized_outputs
    return answer.is_identical or (answer.is_float and not answer.gap.mismatch and is_bearable)


def _doubt(trial: Trial, pair: ReducedPair, audit: Audit) -> str | None:
    traced, replayed = pair.runs(trial)
    is_as_good = partial(_is_within, policy.CLEARLY_WORSE, trial, pair)
    if any(each.is_of_a_part for each in erasures(pair.graph, audit.concatenated)):
        return "a grid may erase one operand of a Concat"
    if audit.strays:
        # A narrow graph's stray may be a clamped constant's, which plain floats would not have.
        if pair.is_narrow or not is_as_good(pair.auditor.plain_outputs):
            return f"{audit.strays[0].piece.outputs[0]} is off by {audit.strays[0].error:.2g} as it runs"
    elif not (identical(audit.outputs, replayed.outputs) or is_as_good(lambda _: audit.outputs)):
        return "the run that was looked into is not the one that was judged"
    if optimizes(traced.engine):
        expected = flatten(traced.outputs)
        unfused = signals_of(expected, flatten(on_engine(traced.engine.unoptimized())(traced)), trial.padding)
        for name, error in errors_of([trial], pair, lambda run: run.outputs).items():
            slight = max(policy.SLIGHT * error.error_to_spread, policy.NEGLIGIBLE)
            if not (name in unfused and unfused[name].error_to_spread <= slight):
                return f"the {traced.role}'s optimizer moves {name}"
    return None

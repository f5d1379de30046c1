"""Bringing a float16 or quantized candidate within a budget, on the user's inputs and on others like them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from onnxparity.errors import RunError
from onnxparity.graph.model import Graph
from onnxparity.jobs.samples import Samples
from onnxparity.locate.naming import nodes_to_name
from onnxparity.locate.replay import Replayer
from onnxparity.noise.accuracy import Tally
from onnxparity.repair.widen import Step, Widening
from onnxparity.sides.base import Side
from onnxparity.tensors.values import Values
from onnxparity.trial.trial import Trial
from onnxparity.verdict.tolerance import Tolerance
from onnxparity.wording import count, listing, sentences

WORTH_CUTTING = 0.01
"""Without a budget, a relative L2 error above this is cut to `_CUT` of itself."""
_CUT = 1 / 6
_FRESH = 8
_MOST_GROWTH = 4 / 3
"""How much larger than the candidate's the weights may grow for the sake of an input that is not the user's."""
_SMALL_BYTES = 1 << 20


@dataclass(frozen=True)
class Met:
    graph: Graph
    advice: str
    account: str


class ErrorBudget:
    def __init__(self, tolerance: Tolerance | None, samples: Samples, trial: Trial, replayer: Replayer) -> None:
        self._tolerance = tolerance
        self._replayer = replayer
        self._own = list(samples.trials()) if trial.given else [trial]
        alike = (Trial(samples.pair, sample, given=False) for sample in samples.variations(trial.sample).alike())
        self._fresh = [each for each in islice(alike, _FRESH) if not any(run.failure for run in each.runs)]

    def __str__(self) -> str:
        return str(self._tolerance or "a sixth of its error")

    def met(self, original: Side) -> Met | None:
        """`original` is the candidate before any repair, which the gain is told against."""
        widening = Widening(self._replayer)
        most = _MOST_GROWTH * self._replayer.subject.graph.weight_bytes + _SMALL_BYTES
        found = self._meeting(widening, self._own + self._fresh)
        if found is None or found[0].weight_bytes > most:
            roomy = widening.longest(lambda graph: graph.weight_bytes <= most)
            found = roomy if roomy and not self._miss(roomy[0], self._own) else self._meeting(widening, self._own)
        return self._told(*found, widening.regions, original) if found else None

    def _meeting(self, widening: Widening, trials: list[Trial]) -> tuple[Graph, list[Step]] | None:
        """Only the inputs that were seen to miss the budget are run at every step of the bisection."""
        hard = trials[:1]
        while (found := widening.fewest(lambda graph: self._miss(graph, hard) is None)) and (
            missed := self._miss(found[0], trials)
        ):
            if missed in hard:  # the runtime does not repeat itself
                return None
            hard.insert(0, missed)
        return found

    def _results(self, graph: Graph, trials: list[Trial]) -> Iterator[tuple[Trial, Values]]:
        runs = self._replayer.subject.engine.run_each(graph, (trial.candidate.feeds for trial in trials))
        return zip(trials, map(self._replayer.subject.compared, runs), strict=True)

    def _misses(self, trial: Trial, result: Values) -> bool:
        expected = trial.reference.outputs
        if self._tolerance:
            return self._tolerance.is_exceeded(expected, result)
        return _error([(expected, result)]) > _CUT * _error([(expected, trial.candidate.outputs)])

    def _miss(self, graph: Graph, trials: list[Trial]) -> Trial | None:
        try:
            return next((trial for trial, result in self._results(graph, trials) if self._misses(trial, result)), None)
        except RunError:
            return trials[0]

    def _told(self, graph: Graph, steps: list[Step], regions: int, original: Side) -> Met:
        unmet = sum(self._misses(*outcome) for outcome in self._results(graph, self._fresh))
        results = list(self._results(graph, self._own))
        before = _error(
            [(trial.reference.outputs, trial.with_side("candidate", original).candidate.outputs) for trial in self._own]
        )
        after = _error([(trial.reference.outputs, result) for trial, result in results])
        weights = graph.used_constants.values()
        narrow = sum(each.nbytes for each in weights if each.dtype.itemsize < 4) / (graph.weight_bytes or 1)
        widened = [region for step in steps for region in step.regions]
        small = sum(len(step.regions) for step in steps if step.by_channel)
        account = sentences(
            f"To meet {self}, it computes {len(widened):,} of its {count(regions, 'rounding region')} in float32.",
            small and f"In {small:,} of those the weights stay int8, with a scale for each channel.",
            f"The relative L2 error goes from {before:.2g} to {after:.2g}; {narrow:.0%} of weight bytes stay narrow.",
            unmet and f"On {unmet} of {len(self._fresh)} generated inputs it misses that, short of a far larger model.",
        )
        nodes = [node for region in widened for node in nodes_to_name(region, region.base)[:1]]
        return Met(graph, f"keep {listing(nodes)} in float32", account)


def _error(results: list[tuple[Values, Values]]) -> float:
    tally = Tally()
    for expected, actual in results:
        tally.add(expected, actual)
    return tally.worst_l2()

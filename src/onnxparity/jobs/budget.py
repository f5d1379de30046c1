"""Bringing a float16 or quantized candidate within a budget, on the user's inputs and on others like them."""

from dataclasses import dataclass
from itertools import islice

from onnxparity.diagnose.tolerance import Tolerance
from onnxparity.errors import RunError
from onnxparity.graph.model import Graph
from onnxparity.jobs.samples import Samples
from onnxparity.locate.naming import nodes_to_name
from onnxparity.locate.replay import Replayer
from onnxparity.noise.accuracy import Tally
from onnxparity.repair.widen import Step, Widening
from onnxparity.tensors.values import Values
from onnxparity.trial.trial import Trial
from onnxparity.wording import count, listing

WORTH_CUTTING = 0.01
"""Without a budget, a relative L2 error above this is cut to `_CUT` of itself."""
_CUT = 1 / 6
_FRESH = 8


@dataclass(frozen=True)
class Met:
    graph: Graph
    advice: str
    account: str


class Budget:
    def __init__(self, tolerance: Tolerance | None, samples: Samples, trial: Trial, replayer: Replayer) -> None:
        self._tolerance = tolerance
        self._replayer = replayer
        self._own = list(samples.trials()) if trial.given else [trial]
        alike = (Trial(samples.pair, sample, given=False) for sample in samples.variations(trial.sample).alike())
        self._fresh = [each for each in islice(alike, _FRESH) if not any(run.failure for run in each.runs)]
        self._first = trial

    def __str__(self) -> str:
        return str(self._tolerance or "a sixth of its error")

    def met(self) -> Met | None:
        widening = Widening(self._replayer)
        # Only the inputs that were seen to miss the budget are run at every step of the bisection.
        hard, found, unmet = [self._first], None, 0
        while True:
            if wider := widening.fewest(lambda graph: self._miss(graph, hard) is None):
                found = wider
            elif found and hard[0] in self._fresh:  # nothing serves for this one, and it is not the user's
                self._fresh.remove(hard.pop(0))
                unmet += 1
            else:
                return None
            if not (missed := self._miss(found[0], self._own + self._fresh)):
                return self._told(*found, widening.regions, unmet)
            hard.insert(0, missed)

    def _results(self, graph: Graph, trials: list[Trial]) -> "zip[tuple[Trial, Values]]":
        runs = self._replayer.subject.engine.run_each(graph, (trial.candidate.feeds for trial in trials))
        return zip(trials, map(self._replayer.subject.compared, runs), strict=True)

    def _miss(self, graph: Graph, trials: list[Trial]) -> Trial | None:
        def misses(trial: Trial, result: Values) -> bool:
            expected = trial.reference.outputs
            if self._tolerance:
                return self._tolerance.is_exceeded(expected, result)
            return _error([(expected, result)]) > _CUT * _error([(expected, trial.candidate.outputs)])

        try:
            return next((trial for trial, result in self._results(graph, trials) if misses(trial, result)), None)
        except RunError:
            return trials[0]

    def _told(self, graph: Graph, steps: list[Step], regions: int, unmet: int) -> Met:
        results = list(self._results(graph, self._own))
        before = _error([(trial.reference.outputs, trial.candidate.outputs) for trial, _ in results])
        after = _error([(trial.reference.outputs, result) for trial, result in results])
        weights = graph.used_constants.values()
        narrow = sum(each.nbytes for each in weights if each.dtype.itemsize < 4) / (
            sum(each.nbytes for each in weights) or 1
        )
        widened = [region for step in steps for region in step.regions]
        small = sum(len(step.regions) for step in steps if step.by_channel)
        sentences = [
            f"To meet {self}, it computes {len(widened):,} of {count(regions, 'region')} in float32.",
            *[f"Of those, {small:,} keep their weights in int8, with a scale for each channel."] * bool(small),
            f"The relative L2 error goes from {before:.2g} to {after:.2g}; {narrow:.0%} of weight bytes stay narrow.",
            *[f"On {unmet} of {_FRESH} inputs like yours, no choice of regions meets the budget."] * bool(unmet),
        ]
        nodes = [node for region in widened for node in nodes_to_name(region, region.base)[:1]]
        return Met(graph, f"keep {listing(nodes)} in float32", " ".join(sentences))


def _error(results: list[tuple[Values, Values]]) -> float:
    tally = Tally()
    for expected, actual in results:
        tally.add(expected, actual)
    return tally.worst_l2()

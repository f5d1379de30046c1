"""The experiments on one trial that a verdict and its explanation share. Each is made once, when first asked for."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from onnxparity import progress
from onnxparity.errors import RunError
from onnxparity.evidence.proof.audit import Audit
from onnxparity.evidence.proof.pair import ReducedPair, Vouches, reduced_pair
from onnxparity.evidence.replay.faults import Localization, ReplayResult, localize
from onnxparity.evidence.replay.optimizer import optimizes
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.float64 import in_float64
from onnxparity.evidence.rounding.measure import sampled
from onnxparity.evidence.rounding.model import NoiseModel, is_reduced, noise_model
from onnxparity.graph.model import random_nodes
from onnxparity.graph.precision import narrowest_type
from onnxparity.limits import COSTLY_BYTES
from onnxparity.once import once
from onnxparity.policy import LAST_BITS
from onnxparity.sides.side import Run
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import relative_error
from onnxparity.tensors.values import Values


class Experiments:
    """The costly measurements on one trial."""

    def __init__(self, trial: Trial, patience: float = math.inf, peers: Callable[[], list[Trial]] = list) -> None:
        self.trial = trial
        self.peers = peers
        """Gives trials of a few other samples, on which a doubt can be confirmed."""
        self.patience = patience
        """Seconds for the regions, if the outputs fail whatever those show, short of an excuse."""
        self.has_given_up = False
        """Whether that time ran out."""
        self.trace_failure: RunError | None = None
        """Why a side's inner values could not be had."""
        self.localized: Localization | None = None
        """What `regions` found, if it was asked."""
        self.audited: Audit | None = None
        """The same for `audit`."""

    @once
    def reduced(self) -> ReducedPair | None:
        return reduced_pair(self.trial) if is_reduced(*self.trial.runs) and not self.trial.has_failed() else None

    @once
    def audit(self) -> Audit | None:
        """Check the coarser side's kernels as they run; None where that cannot be done."""
        if (pair := self.reduced()) and pair.auditor.fits(run := pair.runs(self.trial)[1]):
            with suppress(RunError):
                self.audited = pair.auditor.audit(run)
        return self.audited

    @once
    def noise(self) -> NoiseModel:
        return noise_model(self.trial)

    @once
    def regions(self) -> Localization | None:
        """Replay each region that is not proved, and find the faults; None where a side shows no inner values."""
        if self.has_given_up or all(run.failure for run in self.trial.runs):
            return None
        try:
            self.localized = localize(self.trial, self.noise(), self._vouching())
        except RunError as error:
            self.trace_failure = error
        return self.localized

    def _vouching(self) -> Vouches | None:
        pair, audit = self.reduced(), self.audited
        return pair.vouching(audit) if pair and audit and self.noise().opposite.role == pair.role else None

    def regions_of_a_failure(self) -> Localization | None:
        """Give the regions, unless that takes too long: a lost alignment can search for hours."""
        with progress.time_limit(self.patience) as limit:
            self.regions()
        self.has_given_up |= limit.has_cut_short
        return self.localized

    def replay(self) -> ReplayResult | None:
        """Get every region's own error, for the figures and the chart."""
        return regions.replay if (regions := self.regions()) else None

    @once
    def truth(self) -> Values | None:
        """Compute the traced outputs in float64; None if that fails, or if they are beyond its rounding."""
        traced = self.noise().perturbed.onnx
        if traced is None or traced.trace().failures:
            return None
        values = in_float64(traced.engine, traced.graph, traced.trace().values)
        # The evaluators that have float64 kernels get a few operators wrong.
        return traced.compared(values) if values and self.noise().own().admits(traced.compared(values)) else None

    def second_roundings(self) -> Iterator[Allowance]:
        """Estimate a large model's allowance from a run of the reference with its optimizations off, and then of both.

        Such a run is a second, correct rounding, and costs far less than tracing and perturbing the graph.
        """
        trial, allowance = self.trial, Allowance.around(self.trial.reference.outputs)
        for run in (each.onnx for each in trial.runs):
            if run is None or run.engine.runtime.as_written is None or not optimizes(run.engine):
                return
            is_costly = run.graph.weight_bytes >= COSTLY_BYTES
            if not is_costly or relative_error(trial.reference.outputs, trial.candidate.outputs) > LAST_BITS:
                return
            try:
                plain = run.compared(run.side.run_once(run.engine.unoptimized(), run.feeds))
            except RunError:
                return
            if relative_error(run.outputs, plain) > LAST_BITS:
                return
            yield (allowance := allowance.joined(sampled(run.outputs, plain)))


def steady_part(trial: Trial) -> Trial:
    """Run a trial again, comparing only the outputs that no random node reaches."""
    cones = [(name, run.graph.cut([own])) for run in trial.graph_runs for name, own in run.names.items()]
    reached = {name for name, cone in cones if random_nodes(cone)}
    outputs = {name: own for name, own in trial.pair.outputs.items() if name not in reached}
    return replace(trial.pair, outputs=outputs, has_same_draws=True).run(trial.sample, given=trial.given)


def second_answer(run: Run) -> Values | RunError | None:
    """Ask a side again, and give its answer if that is further from the first than rounding explains.

    A side that is in training mode gives None: that is the better name for it, and its draws are held in measuring.
    """
    graph = run.onnx.graph if run.onnx else None
    if run.onnx and graph:
        engine, has_dropout = run.onnx.engine, any(node.op == "Dropout" for node in graph.nodes)
        remedies = engine.runtime.remedies(engine.options) if has_dropout else []
        if random_nodes(graph) or any(remedy.cause == "training-mode" for remedy in remedies):
            return None
    # Rounding cannot be measured on a side that may not hold still.
    allowance = Allowance.assumed(run.outputs, narrowest_type(graph) if graph else run.side.narrow)
    again = run.second_outcome()
    return again if isinstance(again, RunError) or not allowance.admits(again) else None


def repeats_itself(run: Run) -> bool:
    """Say whether a side gives the same answer when asked again and, if every run gets one seed, with another."""
    reseeded = run.side.reseeded()
    return second_answer(run) is None and not (reseeded and answers_differently(run, run.rerun(side=reseeded)))


def answers_differently(run: Run, other: Run) -> bool:
    """Say whether one side's answers under two conditions are further apart than rounding is assumed to go."""
    return not (run.failure or other.failure or Allowance.assumed(run.outputs, run.side.narrow).admits(other.outputs))

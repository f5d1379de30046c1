"""The experiments on one trial that a verdict and its explanation share. Each is made once, when first asked for."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from onnxparity import deadline
from onnxparity.errors import RunError
from onnxparity.graph.draws import random_nodes
from onnxparity.limits import COSTLY_BYTES
from onnxparity.localize.faults import Localization, localize
from onnxparity.localize.optimizer import optimizes
from onnxparity.localize.replay_result import ReplayResult
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.declared import narrowest_type
from onnxparity.noise.float64 import in_float64
from onnxparity.noise.measure import sampled
from onnxparity.noise.model import NoiseModel, noise_model
from onnxparity.once import once
from onnxparity.policy import LAST_BITS
from onnxparity.proof.audit import Audit
from onnxparity.proof.pair import ReducedPair, Vouches, reduced_pair
from onnxparity.sides.side import Run
from onnxparity.tensors.distance import relative_error
from onnxparity.tensors.values import Values
from onnxparity.trial import Trial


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
        return None if self.trial.has_failed() else reduced_pair(self.trial)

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
        return pair.vouching(audit) if pair and audit and self.noise().subject.role == pair.role else None

    def regions_of_a_failure(self) -> Localization | None:
        """Give the regions, unless that takes too long: a lost alignment can search for hours."""
        with deadline.within(self.patience) as limit:
            self.regions()
        self.has_given_up |= limit.has_cut_short
        return self.localized

    def replayed(self) -> ReplayResult | None:
        """Get every region's own error, for the figures and the chart."""
        return regions.replayed if (regions := self.regions()) else None

    @once
    def truth(self) -> Values | None:
        """Compute the base's outputs in float64; None if that fails, or if they are beyond the base's rounding."""
        base = self.noise().base.fragments
        if base is None or base.trace().failures:
            return None
        values = in_float64(base.engine, base.graph, base.trace().values)
        # The evaluators that have float64 kernels get a few operators wrong.
        return base.compared(values) if values and self.noise().of_base().admits(base.compared(values)) else None

    def second_roundings(self) -> Iterator[Allowance]:
        """Estimate a large model's allowance from a run of the reference with its optimizations off, and then of both.

        Such a run is a second, correct rounding, and costs far less than tracing and perturbing the graph.
        """
        trial, allowance = self.trial, Allowance.around(self.trial.reference.outputs)
        for run in (each.fragments for each in trial.runs):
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
    graph = run.fragments.graph if run.fragments else None
    if run.fragments and graph:
        remedies = run.fragments.engine.runtime.remedies(run.fragments.engine.options)
        is_converted = any(remedy.cause == "training-mode" for remedy in remedies)
        if random_nodes(graph) or (is_converted and any(node.op == "Dropout" for node in graph.nodes)):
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

"""Two sides on one sample."""

import copy
from concurrent.futures import Future
from dataclasses import replace
from threading import Thread

from onnxparity import progress
from onnxparity.findings import Role
from onnxparity.sides.base import Side
from onnxparity.sides.module import ModuleSide
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.tensors.values import Values
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.pair import Pair, unchanged
from onnxparity.trial.run import GraphRun, Run


class Trial:
    def __init__(self, pair: Pair, sample: Values, *, given: bool = True, origin: "Trial | None" = None) -> None:
        self.pair = pair
        self.sample = sample
        self.given = given
        """Whether the user supplied the sample."""
        self.origin = origin
        """A trial on which the sides agreed, if this one is a variation of it."""
        self.reference = run_of(
            "reference", pair.reference, sample, unchanged(pair.reference.inputs), unchanged(pair.outputs)
        )
        self.candidate = run_of("candidate", pair.candidate, sample, pair.inputs, pair.outputs)

    @property
    def is_variation(self) -> bool:
        return self.origin is not None and not self.given

    @property
    def runs(self) -> tuple[Run, Run]:
        return self.reference, self.candidate

    def has_failed(self) -> bool:
        """Whether a side gives no answer."""
        return any(run.failure for run in self.runs)

    def other(self, run: Run) -> Run:
        return self.candidate if run.role == "reference" else self.reference

    @property
    def graph_runs(self) -> list[GraphRun]:
        return [run for run in self.runs if isinstance(run, GraphRun)]

    def run_both(self) -> None:
        """At the same time, since loading a model keeps only one core busy."""
        progress.say("running both sides")
        if self.reference.side is self.candidate.side:
            self.reference.outcome()
            return
        done: Future[object] = Future()

        def run_candidate() -> None:
            try:
                done.set_result(self.candidate.outcome())
            except Exception as error:
                done.set_exception(error)

        # A daemon, so that Ctrl-C does not wait for a side that hangs.
        Thread(target=run_candidate, daemon=True).start()
        self.reference.outcome()
        done.result()

    def of(self, pair: Pair) -> "Trial":
        """The same sample on other sides."""
        return Trial(pair, self.sample, given=self.given)

    def with_side(self, role: Role, side: Side, like: Run | None = None) -> "Trial":
        """The same sample with one side changed. The other keeps what it has run.

        The new side has the names of the one that it replaces, or those of `like`.
        """
        trial = copy.copy(self)
        named = like or getattr(self, role)
        setattr(trial, role, run_of(role, side, self.sample, named.inputs, named.names))
        trial.pair = replace(self.pair, reference=trial.reference.side, candidate=trial.candidate.side)
        return trial


def run_of(role: Role, side: Side, sample: Values, inputs: dict[str, str], names: dict[str, str]) -> Run:
    kind = GraphRun if isinstance(side, OnnxSide) else ModuleRun if isinstance(side, ModuleSide) else Run
    return kind(role, side, sample, inputs, names)

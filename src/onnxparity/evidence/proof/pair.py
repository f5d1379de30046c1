"""What is known of two graphs of different precision on every input. It is worked out once for the pair."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from onnxparity import progress
from onnxparity.evidence.proof.audit import Audit, Auditor
from onnxparity.evidence.proof.matching import Proof, prove
from onnxparity.evidence.proof.twin import makes_a_choice
from onnxparity.findings import Role
from onnxparity.graph import Graph, Node, ops
from onnxparity.graph.edit import is_narrow
from onnxparity.graph.precision import is_quantized_alone, narrowest_type, precision_rank, quantized_nodes
from onnxparity.sides.side import GraphRun
from onnxparity.sides.trial import Trial

_log = logging.getLogger(__name__)

Vouches = Callable[[Graph, Mapping[str, str]], bool]
"""Says whether a replayed piece is known to be right, given the traced names for its inputs and its result."""


@dataclass(frozen=True)
class ReducedPair:
    """Two graphs of different precision, and what is proved of them. The coarser one is the replayed side."""

    role: Role
    """The replayed side's."""
    graph: Graph
    outputs: dict[str, str]
    """Its own name for each that is compared."""
    proof: Proof
    auditor: Auditor

    def runs(self, trial: Trial) -> tuple[GraphRun, GraphRun]:
        """Give a trial's traced side and its replayed side."""
        traced, replayed = sorted(trial.graph_runs, key=lambda run: run.role == self.role)
        return traced, replayed

    @cached_property
    def is_narrow(self) -> bool:
        return is_narrow(narrowest_type(self.graph))

    @cached_property
    def quantized_outputs(self) -> list[str]:
        return self._behind([node for node in self.graph.nodes if node.op in ops.QUANTIZED])

    @cached_property
    def chosen_outputs(self) -> list[str]:
        """Those that may jump, as they depend on a choice among floats."""
        return self._behind([node for node in self.graph.nodes if makes_a_choice(self.graph, node)])

    @property
    def is_proved(self) -> bool:
        """Whether right kernels leave nothing but rounding and clipping to explain an error."""
        return self.proof.is_complete and not self.chosen_outputs

    def vouching(self, audit: Audit) -> Vouches:
        """Give the test for a region that needs no replay on the input of this audit."""
        doubted = {*self.proof.open, *(node for node in self.graph.nodes if makes_a_choice(self.graph, node))}
        doubted.update(node for stray in audit.strays for node in stray.piece.nodes)
        doubted.update(usage.grid.node for usage in audit.ranges if usage.clipping)

        def vouches(piece: Graph, partners: Mapping[str, str]) -> bool:
            are_partners = (self.proof.partners.get(own) == self.proof.first_of(each) for own, each in partners.items())
            return doubted.isdisjoint(piece.nodes) and all(are_partners)

        return vouches

    def _behind(self, nodes: list[Node]) -> list[str]:
        made = [name for node in nodes for name in node.outputs]
        reached = {*made, *(name for node in self.graph.downstream(made) for name in node.outputs)}
        return [name for name, own in self.outputs.items() if own in reached]


def reduced_pair(trial: Trial) -> ReducedPair | None:
    """Prove a trial's pair; None unless one graph is narrow or quantized where the other is not."""
    if len(trial.graph_runs) < 2 or trial.is_as_written:
        return None
    sides = [
        (run.side.graph, run.side.path, *run.engine.options.items(), *run.names.items()) for run in trial.graph_runs
    ]
    runtimes = [run.engine.runtime for run in trial.graph_runs]
    key = "reduced pair", *sides, *runtimes, *trial.pair.inputs.items()
    return trial.graph_runs[0].engine.workspace.once(key, partial(_proved, trial))


def _proved(trial: Trial) -> ReducedPair | None:
    traced, replayed = sorted(trial.graph_runs, key=lambda run: precision_rank(run.graph))
    is_coarser = precision_rank(replayed.graph) > precision_rank(traced.graph) and not quantized_nodes(traced.graph)
    is_reduced = is_quantized_alone(replayed.graph, traced.graph) or is_narrow(narrowest_type(replayed.graph))
    # The twin is in float32, and runs in the traced side's worker.
    if not (
        is_coarser and is_reduced and traced.engine.is_ort_on_this_cpu and narrowest_type(traced.graph).itemsize <= 4
    ):
        return None
    progress.say("matching the graphs and their weights")
    inputs = {own: traced.inputs[name] for name, own in replayed.inputs.items() if name in traced.inputs}
    outputs = [(own, traced.names[name]) for name, own in replayed.names.items()]
    proof = prove(traced.graph, replayed.graph, inputs, outputs)
    _log.debug("of %d operations, %d are open: %s", proof.operations, len(proof.open), list(proof.open)[:3])
    return ReducedPair(replayed.role, replayed.graph, replayed.names, proof, Auditor(replayed, proof, traced.engine))

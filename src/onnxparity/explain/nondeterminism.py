"""One side differs from itself."""

from onnxparity.errors import RunError
from onnxparity.explain.finding import failure_of, finding_at
from onnxparity.findings import Finding, Fix
from onnxparity.graph.draws import random_nodes
from onnxparity.graph.node import Node
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.coarseness import narrowest_type
from onnxparity.noise.distance import plainly_close
from onnxparity.tensors.values import flatten
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.run import GraphRun, Run


def explain(run: Run) -> Finding | None:
    if isinstance(run, GraphRun) and random_nodes(run.graph):
        return None  # it is in training mode, which is the better name for it
    # Rounding cannot be measured on a side that may not hold still.
    allowance = Allowance.assumed(run.outputs, narrowest_type(run.graph) if isinstance(run, GraphRun) else None)
    try:
        if allowance.admits(run.again()):
            return None
        summary = f"The {run.role} gave two answers to one input, further apart than rounding explains."
    except RunError as error:
        summary = f"On an input that it had just answered, {failure_of(run.role, error)}."
    if (
        isinstance(run, GraphRun)
        and any(remedy.cause == "training-mode" for remedy in run.engine.runtime.remedies(run.engine.options))
        and any(node.op == "Dropout" for node in run.graph.nodes)
    ):
        return None  # the same, for a converted module
    if isinstance(run, ModuleRun):
        summary += " Its buffers, attributes and seeds were restored in between, so it keeps state somewhere else."
        return Finding(
            "hidden-state",
            summary,
            at_fault=run.role,
            fix=Fix("pass the state in as an input, and return it as an output"),
        )
    finding = finding_at(
        "nondeterminism", summary, {run.role: _first_to_vary(run) if isinstance(run, GraphRun) else []}
    )
    finding.at_fault = run.role
    return finding


def _first_to_vary(run: GraphRun) -> list[Node]:
    # Twice in one session: a fresh one may seed its generator the same way every time.
    exposed = run.graph.cut(run.graph.inner_values)
    try:
        first, second = run.engine.as_written().run_each(exposed, [run.feeds, run.feeds])
    except RunError:
        return []
    for name in exposed.outputs:
        one, other = flatten({name: first[name]}), flatten({name: second[name]})
        if one.keys() != other.keys() or not all(plainly_close(array, other[path]) for path, array in one.items()):
            return [run.graph.producer[name]]
    return []

"""One side differs from itself."""

from onnxparity.causes.finding import failure_of, finding_at
from onnxparity.errors import RunError
from onnxparity.findings import Finding, Fix
from onnxparity.graph.node import Node
from onnxparity.noise.distance import plainly_close
from onnxparity.sides.pytorch.run import ModuleRun
from onnxparity.sides.run import GraphRun, Run
from onnxparity.tensors.values import flatten
from onnxparity.verdict.experiments import second_answer


def explain(run: Run) -> Finding:
    """For a side that was seen not to repeat its answer."""
    summary = f"The {run.role} gave two answers to one input, further apart than rounding explains."
    if isinstance(error := second_answer(run), RunError):
        summary = f"On an input that it had just answered, {failure_of(run.role, error)}."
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
        first, second = run.engine.unoptimized().run_each(exposed, [run.feeds, run.feeds])
    except RunError:
        return []
    for name in exposed.outputs:
        one, other = flatten({name: first[name]}), flatten({name: second[name]})
        if one.keys() != other.keys() or not all(plainly_close(array, other[path]) for path, array in one.items()):
            return [run.graph.producer[name]]
    return []

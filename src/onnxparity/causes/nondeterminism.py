"""One side differs from itself."""

from onnxparity.causes.explanation import Explanation
from onnxparity.causes.problem import Problem
from onnxparity.errors import RunError
from onnxparity.evidence.experiments import second_answer
from onnxparity.findings import Statement
from onnxparity.graph import Node
from onnxparity.report import details, evidence
from onnxparity.sides.side import GraphRun, Run
from onnxparity.tensors.distance import plainly_close
from onnxparity.tensors.values import flatten


def in_trial(problem: Problem) -> list[Explanation]:
    run = problem.examination.unsteady
    if not (run and (shown := unrepeated(run))):
        return []
    nodes = _first_to_vary(run.fragments) if run.fragments else []
    return [Explanation("nondeterminism", shown, nodes={run.role: nodes}, at_fault=run.role)]


def unrepeated(run: Run) -> Statement | None:
    """Say how a side failed to repeat its answer, if it did."""
    if isinstance(again := second_answer(run), RunError):
        return evidence.fails_when_repeated(details.failure_of(run.role, again))
    return None if again is None else evidence.two_answers(run.role)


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

"""One side differs from itself."""

from onnxparity.causes.explanation import Explanation, failure_of
from onnxparity.causes.problem import Problem, hypothesis, is_unsteady
from onnxparity.errors import RunError
from onnxparity.evidence.experiments import second_answer
from onnxparity.findings import Role, Statement
from onnxparity.graph import Node
from onnxparity.report.statement import Text, statement
from onnxparity.sides.side import GraphRun, Run
from onnxparity.tensors.distance import plainly_close
from onnxparity.tensors.values import flatten


@hypothesis("nondeterminism", is_unsteady)
def in_trial(problem: Problem) -> list[Explanation]:
    run = problem.examination.unsteady
    if not (run and (shown := unrepeated(run))):
        return []
    nodes = _first_to_vary(run.onnx) if run.onnx else []
    return [Explanation("nondeterminism", shown, nodes={run.role: nodes}, at_fault=run.role)]


def unrepeated(run: Run) -> Statement | None:
    """Say how a side failed to repeat its answer, if it did."""
    if isinstance(again := second_answer(run), RunError):
        return fails_when_repeated(failure_of(run.role, again))
    return None if again is None else two_answers(run.role)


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


# What the report says


@statement
def two_answers(role: Role) -> str:
    return f"The {role} gave two answers to one input, further apart than rounding explains."


@statement
def fails_when_repeated(failure: Text) -> str:
    return f"On an input that it had just answered, {failure}."

"""What `compare` and `check` do once their sides are paired: the verdict first, then all that follows from it."""

from collections.abc import Callable

from onnxparity.causes.problem import Diagnosis
from onnxparity.jobs.follow_up import FollowUp
from onnxparity.jobs.result import Result, result_of
from onnxparity.pipeline.comparison import Comparison
from onnxparity.sides.workspace import Workspace


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with a report of what was known by then."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def conclude(
    comparison: Comparison,
    follow_up: FollowUp,
    workspace: Workspace,
    procedure: Callable[[Comparison], Diagnosis] | None = None,
) -> Result:
    """Run the comparison, by `procedure` if it is given, verify its fixes, and write what the user asked for."""
    try:
        diagnosis = procedure(comparison) if procedure else comparison.run()
        comparison.settle(diagnosis)
        comparison.verify(diagnosis, procedure)
        result = result_of(comparison, diagnosis)
        follow_up.complete(result, comparison, diagnosis, workspace)
    except KeyboardInterrupt:
        raise Interrupted(result_of(comparison, comparison.hearing.so_far().cut_short("interrupted"))) from None
    return result

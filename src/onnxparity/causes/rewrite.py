"""The two files compute different functions here, whichever runtime runs them."""

from onnxparity.causes.explanation import Explanation, of_region, restore
from onnxparity.causes.problem import Problem, hypothesis
from onnxparity.findings import Role
from onnxparity.graph.changes import files_differ
from onnxparity.localize.naming import misshaping_node, nodes_to_name
from onnxparity.localize.region import Region
from onnxparity.report.statement import NodeName, statement
from onnxparity.wording import one_line

_MOST_CHANGES = 4


@hypothesis("graph-rewrite")
def in_region(region: Region, problem: Problem) -> Explanation | None:
    base, subject = region.base, region.subject
    if not base.can_run or base.graph.nodes == subject.graph.nodes:
        return None
    # On one runtime, the base's nodes must give the base's value and the subject's must not.
    if not region.admits(base.result()) or region.admits(subject.result(base.engine)):
        return None
    named = {node for part in region.by_role for node in nodes_to_name(region, part)}
    changes = [change.what for change in region.changes if named.intersection(change.nodes)]
    if node := misshaping_node(region):
        sizes = one_line(subject.trace().values[node.outputs[0]].tolist(), 80)
        changes.insert(0, other_sizes(node, sizes, base.run.role))
    shown = files_differ(changes[:_MOST_CHANGES], len(changes[_MOST_CHANGES:]))
    return of_region(region, "graph-rewrite", shown, restore(region))


# What the report says


@statement
def other_sizes(node: NodeName, sizes: str, role: Role) -> str:
    return f"{node} works out {sizes}, a value that the {role} does not have here."

"""The two files compute different functions here, whichever runtime runs them."""

from onnxparity.causes.explanation import Explanation, files_differ, of_region, restore
from onnxparity.causes.problem import Problem, hypothesis
from onnxparity.evidence.replay.region import Region, misshaping_node, nodes_to_name
from onnxparity.findings import Role
from onnxparity.report.statement import NodeName, statement
from onnxparity.wording import one_line

_MOST_CHANGES = 4


@hypothesis("graph-rewrite")
def in_region(region: Region, problem: Problem) -> Explanation | None:
    traced, replayed = region.traced, region.replayed
    if not traced.can_run or traced.graph.nodes == replayed.graph.nodes:
        return None
    # On one runtime, the traced nodes must give the expected value, and the replayed nodes must not.
    if not region.admits(traced.result()) or region.admits(replayed.result(traced.engine)):
        return None
    named = {node for part in region.by_role for node in nodes_to_name(region, part)}
    changes = [change.what for change in region.changes if named.intersection(change.nodes)]
    if node := misshaping_node(region):
        sizes = one_line(replayed.trace().values[node.outputs[0]].tolist(), 80)
        changes.insert(0, other_sizes(node, sizes, traced.run.role))
    shown = files_differ(changes[:_MOST_CHANGES], len(changes[_MOST_CHANGES:]))
    return of_region(region, "graph-rewrite", shown, restore(region))


# What the report says


@statement
def other_sizes(node: NodeName, sizes: str, role: Role) -> str:
    return f"{node} works out {sizes}, a value that the {role} does not have here."

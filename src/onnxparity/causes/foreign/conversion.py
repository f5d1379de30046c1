"""A foreign operator and its ONNX nodes compute different functions, and no narrower cause holds."""

from onnxparity.causes.explanation import Explanation, of_region, set_attribute
from onnxparity.causes.problem import Problem, has_a_foreign_side, hypothesis
from onnxparity.causes.source import blamed
from onnxparity.evidence.replay.region import Region, main_path, nodes_to_name
from onnxparity.repair.fixes import Fix, GraphFix, retuned
from onnxparity.report.statement import NodeName, Nodes, statement
from onnxparity.sides.foreign import ForeignTrace
from onnxparity.wording import listing


@hypothesis("export-mistranslation", has_a_foreign_side)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    if not isinstance(run := region.traced.run, ForeignTrace):
        return None
    side, replayed = run.side, region.replayed
    theirs = list(filter(None, [blamed(region)])) if side.is_origin else main_path(region)
    operators = list(dict.fromkeys(map(repr, theirs)))
    if setting := retuned(region, replayed, run.numbers_in(region.traced.graph)):
        node, name, new = setting.node, setting.name, setting.new
        shown = as_if_set(side.format, operators, node, name, setting.old, new)
        advice = set_attribute(node, name, new) if side.is_origin else use_the_kept_setting(node, name, new)
        fixes: list[Fix] = [GraphFix(replayed.run.role, setting.apply)] if side.is_origin else []
        return of_region(region, "export-mistranslation", shown, advice, [node], fixes=fixes)
    nodes = nodes_to_name(region, replayed)
    advice = before_converting((operators if side.is_origin else nodes) or operators or nodes, side.format)
    return of_region(region, "export-mistranslation", other_function(side.format, operators, nodes), advice)


# What the report says


@statement
def other_function(format: str, operators: Nodes, nodes: Nodes) -> str:
    if not operators:
        return f"{format} has nothing for ONNX's {listing(nodes, 4)}."
    if not nodes:
        return f"The ONNX model has nothing for {format}'s {listing(operators, 4)}."
    return f"{format}'s {listing(operators, 4)} and ONNX's {listing(nodes, 4)} compute different functions."


@statement
def as_if_set(format: str, operators: Nodes, node: NodeName, name: str, old: object, new: object) -> str:
    present = f"no {name}" if old is None else f"{name}={old}"
    return f"{node} has {present}. With {name}={new}, it agrees with {format}'s {listing(operators, 4)}."


def before_converting(nodes: Nodes, format: str) -> str:
    return f"before converting, replace {listing(nodes, 4)} with operations that mean the same in ONNX and {format}"


def use_the_kept_setting(node: NodeName, name: str, value: object) -> str:
    return (
        f"convert this very model again; if the converter loses {name}, use a model that has {name}={value} on {node}"
    )

"""A foreign operator and its ONNX nodes compute different functions, and no narrower cause holds."""

from onnxparity.causes.explanation import Explanation, of_region
from onnxparity.causes.problem import Problem
from onnxparity.causes.source import blamed
from onnxparity.localize.naming import main_path, nodes_to_name
from onnxparity.localize.region import Region
from onnxparity.repair.cures import Cure, GraphCure
from onnxparity.repair.edits import retuned
from onnxparity.report import advice, foreign
from onnxparity.sides.foreign_side import ForeignTrace


def in_region(region: Region, problem: Problem) -> Explanation | None:
    if not isinstance(run := region.base.run, ForeignTrace):
        return None
    side, subject = run.side, region.subject
    theirs = list(filter(None, [blamed(region)])) if side.is_origin else main_path(region)
    operators = list(dict.fromkeys(map(repr, theirs)))
    if setting := retuned(region, subject, run.numbers_in(region.base.graph)):
        node, name, new = setting.node, setting.name, setting.new
        shown = foreign.as_if_set(side.format, operators, node, name, setting.old, new)
        fix = advice.set_attribute(node, name, new) if side.is_origin else foreign.use_the_kept_setting(node, name, new)
        cures: list[Cure] = [GraphCure(subject.run.role, setting.apply)] if side.is_origin else []
        return of_region(region, "export-mistranslation", shown, fix, [node], cures=cures)
    nodes = nodes_to_name(region, subject)
    fix = foreign.before_converting((operators if side.is_origin else nodes) or operators or nodes, side.format)
    return of_region(region, "export-mistranslation", foreign.other_function(side.format, operators, nodes), fix)

"""The same nodes on the same input give two answers on two runtimes."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from operator import methodcaller

import numpy as np

from onnxparity.causes.explanation import Explanation, of_failing_node, of_region
from onnxparity.causes.problem import Problem, has_crashed, has_no_finding, has_two_runtimes, hypothesis, is_removed
from onnxparity.errors import RunError
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.replay.region import Region, first_failing_node
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.evidence.rounding.measure import measure_rounding
from onnxparity.findings import Role
from onnxparity.graph import Node
from onnxparity.graph.precision import DeclaredPrecision, kept_in_float32, narrowest_type, rounding_nodes
from onnxparity.graph.validity import specified_shape
from onnxparity.repair.fixes import GraphFix, reconfigured
from onnxparity.report.sentences import UNSATURATE, keep_wide
from onnxparity.report.statement import NodeName, Nodes, statement
from onnxparity.runtimes.openvino import OpenVino
from onnxparity.runtimes.ort import OnnxRuntime
from onnxparity.runtimes.reference import Reference
from onnxparity.sides.engine import Engine
from onnxparity.sides.side import Fragment, built_in_engine, on_another_runtime
from onnxparity.tensors.distance import plainly_close
from onnxparity.tensors.values import holds_floats, rounding_step
from onnxparity.wording import listing


@hypothesis("runtime-kernel", is_removed)
def in_trial(problem: Problem) -> list[Explanation]:
    return [of_saturation(problem.experiments)] if problem.removal and problem.removal.kind == "saturation" else []


def of_saturation(experiments: Experiments) -> Explanation:
    """Explain a difference that goes once the quantized side's integer products are exact."""
    run, regions = experiments.noise().quantized_run(), experiments.regions()
    assert run and regions and run.engine.runtime.exact_integers
    pieces = [region.replayed.graph for region in regions.replay.saturated]
    nodes = [node for piece in pieces for node in piece.nodes if "MatMul" in node.op or "Conv" in node.op]
    fix = reconfigured(run.role, methodcaller("with_options", **run.engine.runtime.exact_integers))
    shown = saturation(run.engine.describe(), nodes)
    return Explanation("runtime-kernel", shown, UNSATURATE, {run.role: nodes[:1]}, run.role, fixes=[fix])


@hypothesis("runtime-kernel", has_two_runtimes)
def in_region(region: Region, problem: Problem) -> Explanation | None:
    traced, replayed = region.traced, region.replayed
    if not traced.can_run:
        return _on_another_runtime(region)
    if found := _by_setting(region):
        return found
    if not region.is_fixed_by(replayed.result(traced.engine)):
        return None
    if _only_lacks_float64(region):
        shown = no_float64_kernel(replayed.engine.describe())
        return of_region(region, "precision", shown, USE_FLOAT64_KERNELS, at_fault=replayed.run.role)
    nodes = [_first_to_differ(region)] if replayed.graph.nodes else []
    if isinstance(region.actual, RunError):
        shown = runs_elsewhere(nodes, traced.engine.describe(), replayed.engine.describe())
    else:
        shown = kernels_differ(nodes, [part.engine.describe() for part in region.by_role])
    found = of_region(region, "runtime-kernel", shown, only=nodes)
    found = _blamed_by_shape(region, _with_a_third_opinion(region, found))
    return _with_a_way_round(region, found, nodes) if replayed.engine.is_on_a_device else found


def _with_a_way_round(region: Region, found: Explanation, nodes: list[Node]) -> Explanation:
    """Keep a node that a device gets wrong in float32 or, if that is no cure, leave it to the CPU."""
    replayed, engine, role = region.replayed, region.replayed.engine, region.replayed.run.role
    widen = partial(kept_in_float32, results=[name for node in nodes for name in node.outputs])
    moved = engine.runtime.off_the_device(engine.options, [node.proto.name for node in nodes])
    if rounding_nodes(replayed.graph) and region.is_fixed_by(replayed.result_of(widen(replayed.graph))):
        advice, found.fixes, found.kept_wide = keep_wide(nodes), [GraphFix(role, widen)], nodes
    elif moved and region.is_fixed_by(replayed.result(engine.with_options(**moved.options))):
        advice, found.fixes = moved.advice, [reconfigured(role, methodcaller("with_options", **moved.options))]
    else:
        return found
    found.advice = f"{advice}; --repro DIR writes a report for the runtime's tracker"
    return found


def _with_a_third_opinion(region: Region, found: Explanation) -> Explanation:
    """Ask a runtime that is on neither side, and tell which side stands alone. A majority can be wrong too."""
    traced, replayed = region.traced, region.replayed
    taken = {type(part.engine.runtime) for part in region.by_role}
    installed = [OnnxRuntime, *([OpenVino] if find_spec("openvino") else []), Reference]
    for runtime in (each for each in installed if each not in taken and not isinstance(region.actual, RunError)):
        third = built_in_engine(runtime, replayed.engine.workspace)
        result = replayed.result(third)
        sides_with = {traced: region.admits(result), replayed: region.admits(result, instead_of=region.actual)}
        if sum(sides_with.values()) == 1:
            alone, backed = (part.engine.describe() for part in sorted(sides_with, key=sides_with.__getitem__))
            found.details.append(stands_alone(alone, backed, third.describe()))
            found.advice = report_it(alone)
            break
    return found


@hypothesis("runtime-kernel", has_crashed, has_no_finding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """A crash is the kernel's if another runtime runs the node."""
    if not (failing := first_failing_node(problem.crashed)):
        return found
    (node, alone), other = failing, _other_engine(failing[1])
    shown = runs_elsewhere([node], other.describe(), alone.engine.describe())
    return [] if isinstance(alone.result(other), RunError) else [of_failing_node(alone, "runtime-kernel", shown)]


def _other_engine(part: Fragment) -> Engine:
    assert part.run.onnx
    return on_another_runtime(part.run.onnx.side).engine


def _on_another_runtime(region: Region) -> Explanation | None:
    """An export is right if another runtime gets its source's result from it."""
    replayed, other = region.replayed, _other_engine(region.replayed)
    result = replayed.result(other)
    # A piece that does not run gives no measure of its rounding.
    is_right = not isinstance(result, RunError) and Allowance.assumed({"": region.expected}).admits({"": result})
    if not (is_right if isinstance(region.actual, RunError) else region.is_fixed_by(result)):
        return None
    shown = export_agrees_elsewhere(other.describe(), replayed.engine.describe())
    return of_region(region, "runtime-kernel", shown)


def _by_setting(region: Region) -> Explanation | None:
    """Try the settings that each runtime suggests, such as TF32 off. Each names its own cause."""
    for part, other_result in ((region.replayed, region.expected), (region.traced, region.actual)):
        engine, role = part.engine, part.run.role
        for remedy in engine.runtime.remedies(engine.options):
            if region.is_fixed_by(part.result(engine.with_options(**remedy.options)), instead_of=other_result):
                shown = runtime_setting(remedy.options, remedy.explanation)
                fixes = [reconfigured(role, methodcaller("with_options", **remedy.options))]
                return of_region(region, remedy.cause, shown, remedy.advice, at_fault=role, fixes=fixes)
    return None


def _only_lacks_float64(region: Region) -> bool:
    """Whether the replayed side's float64 results are all float32 numbers, and right to that precision."""
    actual, float32 = region.actual, np.dtype(np.float32)
    if not holds_floats(actual) or actual.dtype != np.float64:
        return False
    traced, is_narrow = region.traced, np.array_equal(actual, actual.astype(float32), equal_nan=True)
    precision = DeclaredPrecision(float32)
    return is_narrow and measure_rounding(traced.engine, traced.graph, region.values, precision).admits(
        {traced.output: actual}
    )


def _first_to_differ(region: Region) -> Node:
    """Find the node. Those that work on constants alone are replayed with their reader, and may be the one."""
    replayed = region.replayed
    step = rounding_step(narrowest_type(replayed.graph))
    for node in replayed.graph.nodes[:-1]:
        piece = replayed.edited(replayed.graph.cut(node.outputs[:1]))
        expected, actual = piece.result(region.traced.engine), piece.result()
        if isinstance(actual, RunError) or (
            isinstance(expected, np.ndarray) and not plainly_close(expected, actual, step)
        ):
            return node
    return replayed.graph.nodes[-1]


def _blamed_by_shape(region: Region, found: Explanation) -> Explanation:
    """Say which side is wrong, if the shapes differ. No runtime is an oracle, but the specification fixes shapes."""
    shapes = [getattr(value, "shape", None) for value in (region.expected, region.actual)]
    if None not in shapes and shapes[0] != shapes[1]:
        specified = specified_shape(region.replayed.graph, region.replayed.feeds)
        if specified in shapes:
            found.at_fault = role = (region.replayed if specified == shapes[0] else region.traced).run.role
            found.details.append(wrong_shape(role, specified or ()))
    return found


# What the report says

USE_FLOAT64_KERNELS = "use a runtime with float64 kernels, or compare in float32"


@statement
def no_float64_kernel(runtime: str) -> str:
    return f"{runtime} computes float64 in float32."


@statement
def runtime_setting(options: Mapping[str, str], explanation: str) -> str:
    return explanation  # which the runtime, perhaps a plug-in, words itself


@statement
def runs_elsewhere(nodes: Nodes, works_on: str, fails_on: str) -> str:
    return f"{listing(nodes)} runs on {works_on}, and not on {fails_on}."


@statement
def kernels_differ(nodes: Nodes, runtimes: Iterable[str]) -> str:
    return f"{listing(nodes)} gives different answers on {listing(runtimes)}."


@statement
def export_agrees_elsewhere(right_on: str, wrong_on: str) -> str:
    return f"These nodes agree with the module on {right_on}, and not on {wrong_on}."


@statement
def saturation(runtime: str, nodes: Sequence[NodeName]) -> str:
    place = f" in {listing(nodes, 3)}" if nodes else ""
    return f"On this CPU, {runtime} overflows 16 bits as it multiplies int8 weights{place}."


@statement
def wrong_shape(role: Role, specified: Sequence[object]) -> str:
    return f"The specification gives the shape {specified}, so the {role} is wrong."


def stands_alone(alone: str, backed: str, third: str) -> str:
    return f"Asked as a third, {third} agrees with {backed}, so {alone} stands alone."


def report_it(runtime: str) -> str:
    return f"use another runtime than {runtime} for this model, and report it there; --repro DIR writes the report"

"""Following a fault into the subgraph of an If, a Loop or a Scan."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from onnxparity.errors import RunError
from onnxparity.evidence.structure.alignment import distance
from onnxparity.graph import Graph, Node, ops
from onnxparity.graph.bodies import Pass, body_of, passes
from onnxparity.sides.engine import Engine
from onnxparity.sides.side import Fragment, OnnxSide
from onnxparity.sides.trial import Pair, Trial
from onnxparity.tensors.values import Spec, Values


def control_flow_in(part: Fragment) -> Node | None:
    nodes = [node for node in part.graph.nodes if node.op in ops.CONTROL_FLOW]
    return nodes[0] if len(nodes) == 1 else None


def passes_through(engine: Engine, graph: Graph, node: Node, feeds: Values) -> Iterator[Pass]:
    """As many as can be followed."""
    with suppress(RunError):
        operands = graph.cut([name for name in node.reads if name not in feeds], feeds)
        values = feeds | (engine.unoptimized().run(operands, feeds) if operands.outputs else {})
        yield from passes(graph, node, values, engine.unoptimized().run)


def inner_trials(
    reference: tuple[Fragment, Engine], candidate: tuple[Fragment, Engine], *, given: bool
) -> Iterator[tuple[str, Trial]]:
    """The two subgraphs as sides of their own, on the inputs of each pass that the reference's node makes."""
    (ours, our_engine), (theirs, their_engine) = reference, candidate
    our_node, their_node = control_flow_in(ours), control_flow_in(theirs)
    if our_node is None or their_node is None or our_node.op != their_node.op:
        return
    for step in passes_through(our_engine, ours.graph, our_node, ours.feeds):
        their_body = body_of(theirs.graph, their_node, step.attribute)
        if (len(their_body.inputs), len(their_body.outputs)) != (len(step.body.inputs), len(step.body.outputs)):
            return
        their_first = next(passes_through(their_engine, theirs.graph, their_node, theirs.feeds), None)
        if their_first is None or their_first.attribute != step.attribute:
            return
        pair = Pair(
            _side(ours, our_engine, step.body, step.feeds),
            _side(theirs, their_engine, their_body, their_first.feeds),
            _same_inputs(step, their_first, len(our_node.attributes[step.attribute].input)),
            dict(zip(step.body.outputs, their_body.outputs, strict=True)),
        )
        yield f"{step} of {their_node}", pair.run(step.feeds, given=given)


def _same_inputs(ours: Pass, theirs: Pass, declared: int) -> dict[str, str]:
    """Declared inputs pair by position. Captured ones may be read in another order, so they pair by value."""
    paired = dict(zip(ours.body.inputs[:declared], theirs.body.inputs, strict=False))
    free = list(theirs.body.inputs[declared:])
    for name in ours.body.inputs[declared:]:
        paired[name] = min(free, key=lambda own: (distance(ours.feeds[name], theirs.feeds[own]), own != name))
        free.remove(paired[name])
    return paired


def _side(part: Fragment, engine: Engine, body: Graph, feeds: Values) -> OnnxSide:
    assert part.run.onnx
    side = part.run.onnx.side.with_graph(body).with_engine(engine)
    inputs = {name: Spec.of(feeds[name]) for name in body.inputs}
    return replace(side, inputs=inputs, outputs=dict.fromkeys(body.outputs, Spec()))

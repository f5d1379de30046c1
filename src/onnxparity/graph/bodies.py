"""The subgraphs of If, Loop and Scan as graphs of their own, and the inputs that each pass through one gets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxparity.graph.load import graph_from
from onnxparity.graph.model import Graph, Node
from onnxparity.limits import MAX_PASSES
from onnxparity.tensors.values import Values

Evaluate = Callable[[Graph, Values], Values]


@dataclass(frozen=True)
class Pass:
    attribute: str
    index: int | None
    """Which iteration it is; None for a branch."""
    body: Graph
    feeds: Values

    def __str__(self) -> str:
        return self.attribute if self.index is None else f"iteration {self.index}"


def body_of(graph: Graph, node: Node, attribute: str) -> Graph:
    """Make a graph of a node's body. Its inputs are those that it declares, and then the outer values that it uses."""
    body = graph_from(node.attributes[attribute], graph)
    used = body.readers.keys() | body.outputs
    own = {*body.constants, *body.producer, *body.inputs}
    captured = [name for name in node.reads if name in used and name not in own]
    # What a body declares holds for one pass at most, so the feeds give the types.
    return replace(body, inputs=(*body.inputs, *captured), declared={})


def passes(graph: Graph, node: Node, values: Values, evaluate: Evaluate) -> Iterator[Pass]:
    """Yield each pass through a body, given all that the node reads. `evaluate` runs one, to feed a loop's next."""
    if node.op == "If":
        branch = "then_branch" if values[node.inputs[0]] else "else_branch"
        body = body_of(graph, node, branch)
        yield Pass(branch, None, body, {name: values[name] for name in body.inputs})
    elif node.op == "Loop":
        yield from _loop(body_of(graph, node, "body"), node, values, evaluate)
    elif node.op == "Scan" and graph.opsets[""] >= 9:  # opset 8 has a batch axis and other inputs
        yield from _scan(body_of(graph, node, "body"), node, values, evaluate)


def _loop(body: Graph, node: Node, values: Values, evaluate: Evaluate) -> Iterator[Pass]:
    trips, condition, *carried = (values[name] if name else None for name in node.inputs)
    state = [np.array(True) if condition is None else condition, *carried]
    for index in range(MAX_PASSES if trips is None else min(int(trips.item()), MAX_PASSES)):
        if condition is not None and not state[0]:
            return
        feeds = _feeds(body, [np.array(index, np.int64), *state], values)
        yield Pass("body", index, body, feeds)
        results = evaluate(body, feeds)
        state = [results[name] for name in body.outputs[: len(state)]]


def _scan(body: Graph, node: Node, values: Values, evaluate: Evaluate) -> Iterator[Pass]:
    count = node.attributes["num_scan_inputs"]
    state = [values[name] for name in node.inputs[:-count]]
    axes = node.attributes.get("scan_input_axes", [0] * count)
    backwards = node.attributes.get("scan_input_directions", [0] * count)
    scanned = [
        np.moveaxis(values[name], axis, 0)[:: -1 if reverse else 1]
        for name, axis, reverse in zip(node.inputs[-count:], axes, backwards, strict=True)
    ]
    for index in range(min(len(scanned[0]), MAX_PASSES)):
        feeds = _feeds(body, [*state, *(np.asarray(array[index]) for array in scanned)], values)
        yield Pass("body", index, body, feeds)
        results = evaluate(body, feeds)
        state = [results[name] for name in body.outputs[: len(state)]]


def _feeds(body: Graph, declared: list[object], values: Values) -> Values:
    captured = body.inputs[len(declared) :]
    return dict(zip(body.inputs, declared, strict=False)) | {name: values[name] for name in captured}

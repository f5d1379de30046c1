"""Measuring rounding: run a graph with its values nudged as rounding might nudge them, and see how far outputs move."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from zlib import crc32

import numpy as np

from onnxparity.graph import ops
from onnxparity.graph.constant import Constant
from onnxparity.graph.draws import random_nodes
from onnxparity.graph.edit import intercepted
from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node
from onnxparity.graph.serialize import type_with_free_sizes
from onnxparity.noise.amounts import nudges_for
from onnxparity.noise.coarseness import Coarseness
from onnxparity.noise.nudge import Nudge, is_masked
from onnxparity.sides.onnx_side import Engine
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.values import (
    Array,
    Spec,
    Values,
    holds_floats,
    is_integer,
)

_MOST_ALIKE = 128
_HELD = "~held"
_INVERSE = {"Mul": "Div", "Add": "Sub"}


def shaken_outputs(
    engine: Engine, graph: Graph, values: Values, coarseness: Coarseness, draws: int
) -> Iterator[tuple[Values, Values]]:
    """The outputs without and with each draw of noise, less the held ones. `values` come from a clean run."""
    held: set[str] = set()
    if not coarseness.choices:
        graph, values = _with_trees_held(graph, values)
        held.update(
            name for node in graph.nodes if node.op not in ops.TREES for name in choices_of(graph, node, values)
        )
    held.update(name for node in random_nodes(graph) for name in node.outputs if name in values)
    if not (outputs := [name for name in graph.outputs if name not in held]):
        return
    loose = graph.cut(outputs, held)
    nudges = {
        name: found
        for name in (*loose.inputs, *loose.producer)
        if name not in held and not name.endswith(_HELD) and (found := nudges_for(loose, name, values, coarseness))
    }
    weights = _quantized_weights(loose) if coarseness.quantized else {}
    if not nudges and not coarseness.quantized:
        return
    steps, noises = _wiring(nudges, values)
    shaken = intercepted(loose, steps)
    shaken = replace(shaken, inputs=(*shaken.inputs, *weights))
    if engine.runtime.as_written is not None:  # a fixed shape would clash wherever ONNX infers one wrongly
        ranks = {noise: type_with_free_sizes(values[name]) for noise, (name, _) in noises.items()}
        shaken = replace(shaken, declared={**shaken.declared, **ranks})
    rng, workspace = np.random.default_rng(0), engine.workspace

    def feeds(draw: int) -> Values:
        """Draw 0 has no noise. A weight's error is the same for every row, so each draw needs weights of its own."""
        drawn = {noise: nudge.draw(values[name], draw > 0, workspace, rng) for noise, (name, nudge) in noises.items()}
        drawn |= dithered_weights(loose, draw, workspace) if weights else {}
        return {name: values[name] for name in loose.inputs} | drawn

    # The centre is a run without noise. Against the clean values, whatever else the added nodes change (a fusion
    # that they block, float16 that stays wide) would pass for noise. Only dithered weights are meant to show.
    runs = engine.as_written().run_each(shaken, map(feeds, range(coarseness.quantized, draws + 1)))
    centre = {name: values[name] for name in outputs} if coarseness.quantized else next(runs)
    yield from ((centre, outcome) for outcome in runs)


def _with_trees_held(graph: Graph, values: Values) -> tuple[Graph, Values]:
    """Each ensemble reads a clean copy of its features, so that it picks the same leaves and their sum still rounds."""
    copies = {node.inputs[0]: node.inputs[0] + _HELD for node in graph.nodes if node.op in ops.TREES}
    if not (copies := {name: copy for name, copy in copies.items() if name in values}):
        return graph, values
    nodes = [node.renamed(copies, {}) if node.op in ops.TREES else node for node in graph.nodes]
    return graph.rebuilt(nodes, inputs=copies.values()), values | {copy: values[name] for name, copy in copies.items()}


def _wiring(
    nudges: dict[str, list[Nudge]], values: Values
) -> tuple[dict[str, list[tuple[str, str]]], dict[str, tuple[str, Nudge]]]:
    """The steps that each value takes, and for each input of noise, the value and nudge that it is drawn for.

    Runtimes slow down with thousands of inputs. So past a point, like values share their noise, each with a sign of
    its own so that it does not add up.
    """
    rng = np.random.default_rng(1)
    steps: dict[str, list[tuple[str, str]]] = defaultdict(list)
    noises, alike = {}, defaultdict[object, list[str]](list)
    for name, nudge in ((name, nudge) for name, found in nudges.items() for nudge in found):
        earlier = alike[nudge.op, nudge.level, nudge.drifts, Spec.of(values[name]), is_masked(values[name]) and name]
        if len(earlier) < _MOST_ALIKE:
            earlier.append(f"{name}~{nudge.op}")
            noises[earlier[-1]] = name, nudge
            steps[name].append((nudge.op, earlier[-1]))
        else:
            steps[name].append(
                (_INVERSE[nudge.op] if rng.integers(2) else nudge.op, earlier[rng.integers(len(earlier))])
            )
    return steps, noises


def choices_of(graph: Graph, node: Node, values: Values) -> list[str]:
    """The node's outputs that can jump when a float that it reads moves by a hair."""
    if node.op not in ops.CHOICES or not any(
        name in graph.data and holds_floats(values.get(name)) for name in node.inputs
    ):
        return []
    tensors = [name for name in node.outputs if isinstance(values.get(name), np.ndarray)]
    return [name for name in tensors if node.op in ops.JUMPING_FLOATS or not holds_floats(values[name])]


def dithered_weights(graph: Graph, draw: int, workspace: Workspace) -> Values:
    """The graph's quantized weights as they might also have been rounded. Each draw is made once for all inputs."""
    drawn = {}
    for name, bits in _quantized_weights(graph).items():
        weight = graph.constants[name]
        dithered = partial(_dithered, weight, bits, [draw, crc32(name.encode())])
        drawn[name] = workspace.shared((weight, draw), dithered).reshape(weight.shape)
    return drawn


def _quantized_weights(graph: Graph) -> dict[str, int]:
    """Their names, with the bits that one weight takes of a byte."""
    packed = [node for node in graph.nodes if node.op == "MatMulNBits"]
    zero_points = {name for node in graph.nodes if node.op.endswith("uantizeLinear") for name in node.inputs[1:]}
    zero_points.update(name for node in packed for name in node.inputs[2:])
    bits = {node.inputs[1]: node.attributes.get("bits", 4) for node in packed}
    dequantized = {node.inputs[0] for node in graph.nodes if node.op == "DequantizeLinear"}
    return {
        name: bits.get(name, 8)
        for name, constant in graph.used_constants.items()
        if is_integer(constant.dtype) and constant.dtype.itemsize == 1
        if constant.size > 1 and (name in dequantized or len(constant.shape) > 1) and name not in zero_points
    }


def _dithered(weight: Constant, bits: int, seed: list[int]) -> Array:
    """Quantized weights, flat, with a third of them moved by one step: twice the error that quantizing them made."""
    shifts = np.arange(0, 8, bits, dtype=np.int16)
    grid = weight.array().astype(np.int16).reshape(-1, 1)
    grid = grid >> shifts & (1 << bits) - 1 if bits < 8 else grid
    picks = np.random.default_rng(seed).integers(6, size=grid.shape, dtype=np.uint8)
    moved = np.clip(grid + np.array([-1, 1, 0, 0, 0, 0], np.int16)[picks], grid.min(), grid.max())
    return (moved << shifts).sum(-1, dtype=np.int16).astype(weight.dtype)

"""A file that is called in another way than a Transformers model, as a side that is called like one.

The side's graph, which serves to locate a fault, has the usual form. Its own runs still go through the file.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.edit import renamed, with_names, with_nodes
from onnxparity.graph.model import PART_KEY
from onnxparity.sides.side import OnnxSide, Side
from onnxparity.tensors.values import Array, Values

_LOGITS, _TOKENS = "logits", "input_ids"
_GENAI_CACHE = re.compile(r"(past|present)_(key|value)_(self|cross)_(\d+)")
_GENAI_WORDS = {"past": "past_key_values", "present": "present", "self": "decoder", "cross": "encoder"}
GENAI_ENCODER = {"audio_features": "input_features", "hidden_states": "last_hidden_state"}


@dataclass(frozen=True)
class _Window:
    """A cache that holds only the latest positions, from its first row on, in a buffer of the window's size."""

    present: str
    size: int

    def buffer(self, cache: Array) -> Array:
        latest = cache[:, :, -self.size :]
        return np.pad(latest, [(0, 0), (0, 0), (0, self.size - latest.shape[2]), (0, 0)])

    def cache(self, buffer: Array, length: int) -> Array:
        """Give a cache of all positions. Those that have left the window are zero."""
        return np.pad(buffer[:, :, :length], [(0, 0), (0, 0), (max(length - self.size, 0), 0), (0, 0)])


@dataclass(frozen=True)
class Dialect:
    file: OnnxSide
    names: Mapping[str, str] = field(default_factory=dict)
    """For each of the file's inputs and outputs that has another name, the usual one."""
    windows: Mapping[str, _Window] = field(default_factory=dict)
    """By the file's name for the input."""
    keeps_the_last: bool = False
    """Whether the scores of all positions but the last are dropped."""

    @property
    def files(self) -> list[OnnxSide]:
        return [self.file]

    def run(self, feeds: Values, run_file: Callable[[OnnxSide, Values], Values]) -> Values:
        own = {usual: name for name, usual in self.names.items()}
        given = {own.get(name, name): value for name, value in feeds.items()}
        results = run_file(self.file, given | {name: each.buffer(given[name]) for name, each in self.windows.items()})
        for name, window in self.windows.items():
            results[window.present] = window.cache(results[window.present], given[name].shape[2] + _length(given))
        if self.keeps_the_last:
            results[_LOGITS] = results[_LOGITS][:, -1:]
        return {self.names.get(name, name): value for name, value in results.items()}

    def side(self, graph: Graph) -> OnnxSide:
        """Make the side that this graph stands for."""
        inputs, outputs = ({name: graph.spec(name) for name in names} for names in (graph.inputs, graph.outputs))
        return replace(self.file, graph=graph, inputs=inputs, outputs=outputs, path=None, shipped=self)


def _length(feeds: Values) -> int:
    return int(feeds[_TOKENS if _TOKENS in feeds else "inputs_embeds"].shape[1])


def in_the_usual_form(file: OnnxSide, names: Mapping[str, str] | None = None) -> OnnxSide:
    """Give a file these names, and its caches those of Transformers and a row for each position."""
    graph, ends = file.graph, (*file.inputs, *file.outputs)
    names = {name: usual for name, usual in (names or {}).items() if name in ends}
    for match in filter(None, map(_GENAI_CACHE.fullmatch, ends)):
        names[match[0]] = f"{_GENAI_WORDS[match[1]]}.{match[4]}.{_GENAI_WORDS[match[3]]}.{match[2]}"
    windowed = _with_windowed_caches(graph)
    if not (names or windowed):
        return file
    windows = {
        past: _Window(present, node.attributes["local_window_size"])
        for node in windowed
        for past, present in zip(node.inputs[3:5], node.outputs[1:3], strict=True)
    }
    graph = with_nodes(graph, [node.edited(None, None, sliding_window_cache=None) for node in windowed])
    side = Dialect(file, names, windows).side(with_names(graph, names))
    return replace(side, is_assembled=True, padded_ends=frozenset() if windowed else side.padded_ends)


def _with_windowed_caches(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.nodes
        if node.attributes.get("sliding_window_cache") and node.attributes.get("local_window_size", -1) > 0
        if len(set(node.inputs[3:5]) & set(graph.inputs)) == len(set(node.outputs[1:3]) & set(graph.outputs)) == 2
    ]


def scores_only_the_last(side: Side) -> bool:
    """Say whether a decoder declares that it takes any number of tokens, and gives the scores of one position."""
    tokens, logits = side.inputs[_TOKENS].shape or (), side.outputs[_LOGITS].shape or ()
    return len(logits) == 3 and logits[1] == 1 and tokens[-1:] != (1,)


def for_the_last_token(side: Side) -> Side | None:
    """Give a decoder as it scores only the last position; None if it cannot be made to."""
    if not (file := side.onnx):
        return side.also_given({"logits_to_keep": np.array([-1])})
    graph, every, last = file.graph, f"{_LOGITS}~all", f"{_LOGITS}~last"
    maker = graph.producer[_LOGITS]
    # A finding names it as the node before it, since the user's file does not have it.
    pick = Node(Node.make("Gather", [every, last], _LOGITS, axis=1).proto, maker.label).marked(PART_KEY, maker.shown_op)
    moved = renamed(graph, {_LOGITS: every})
    moved = replace(moved, dtypes={**graph.dtypes, **moved.dtypes})
    picking = Dialect(file, keeps_the_last=True).side(
        moved.rebuilt([*moved.nodes, pick], {last: Constant.of(np.array([-1]))})
    )
    later = file.later and for_the_last_token(file.later)
    return replace(picking, later=later.onnx if later else None)

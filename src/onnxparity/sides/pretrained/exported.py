"""The ONNX files of a folder as one model: a graph for the first step of decoding, and one for the later steps.

The first holds the encoder too. Its inputs are the encoder's, as `encoder_input_ids` and `encoder_attention_mask` or
as `input_features`, and the decoder's `input_ids`.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxparity.errors import UsageError
from onnxparity.graph import Graph, Node
from onnxparity.graph.edit import renamed, with_names
from onnxparity.graph.load import graph_from
from onnxparity.graph.model import in_order
from onnxparity.graph.node import FILE_KEY
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.pretrained.folder import Folder
from onnxparity.wording import listing

_PARTS = ("decoder_model_merged", "decoder_model", "model", "decoder_with_past_model", "encoder_model")
"""The first three can take the first step of decoding, and the earliest of them does."""
_SWITCH = "use_cache_branch"
_OF_THE_ENCODER = {
    "input_ids": "encoder_input_ids",
    "attention_mask": "encoder_attention_mask",
    "last_hidden_state": "encoder_hidden_states",
}


def exported_side(folder: Folder, open_file: Callable[[Path], OnnxSide]) -> OnnxSide:
    """Open the files that the folder's maker would run."""
    files = _by_part(folder)
    first, later = _decoder(folder, files, open_file)
    if "encoder_model" in files:
        first = _behind(open_file(files["encoder_model"]), first)
    elif "encoder_hidden_states" in first.inputs:
        raise UsageError(f"{folder.path} lacks encoder_model.onnx, whose result its decoder takes")
    first.folder, first.later = folder, later
    first.files = tuple(dict.fromkeys([*first.files, *folder.files]))
    return first


def _by_part(folder: Folder) -> dict[str, Path]:
    """Find the file for each part of the model. Optimum's quantizer and optimizer add one ending to all their names."""
    if "filename" in folder.settings:
        return {"model": folder.path / Path(folder.settings["filename"]).name}
    variants: dict[str, dict[str, Path]] = {}
    for path in (path for path in folder.files if path.suffix == ".onnx"):
        part = next((part for part in _PARTS if path.stem.startswith(part)), "model")
        variants.setdefault(path.stem.removeprefix(part), {})[part] = path
    if "" not in variants and len(variants) > 1:
        raise UsageError(f"{folder.path} holds several variants of a model: name one file, or give it a folder")
    return variants.get("") or next(iter(variants.values()), {})


def _decoder(
    folder: Folder, files: dict[str, Path], open_file: Callable[[Path], OnnxSide]
) -> tuple[OnnxSide, OnnxSide | None]:
    """Open the model for the first step and, if that is another, the one for the later steps."""
    if not (part := next((part for part in _PARTS[:3] if part in files), None)):
        raise UsageError(f"{folder.path} has no model.onnx or decoder_model.onnx")
    side = open_file(files[part])
    if switch := next((node for node in side.graph.readers.get(_SWITCH, ()) if node.op == "If"), None):
        return _branch(side, switch, "else_branch"), _branch(side, switch, "then_branch")
    if part == "decoder_model" and "decoder_with_past_model" in files:
        later = open_file(files["decoder_with_past_model"])
        return _as_side(side, _marked(side)), _as_side(later, _marked(later))
    return side, None


def _branch(side: OnnxSide, switch: Node, name: str) -> OnnxSide:
    """Put one branch of a merged decoder in its If's place, so that a fault in it can be located."""
    graph = side.graph
    body = graph_from(switch.attributes[name], graph)
    body = renamed(replace(body, outputs=()), dict(zip(body.outputs, switch.outputs, strict=True)))
    nodes = in_order([*(node for node in graph.nodes if node is not switch), *body.nodes])
    whole = replace(graph, nodes=nodes, constants={**graph.constants, **body.constants})
    # The cached branch gives empty stand-ins for the encoder's cache.
    kept = whole.cut(output for output in graph.outputs if output in whole.variable)
    kept = replace(kept, inputs=tuple(name for name in graph.inputs if name in kept.inputs))
    return _as_side(side, _marked(side, kept))


def _behind(encoder: OnnxSide, decoder: OnnxSide) -> OnnxSide:
    """Join an encoder and the decoder that reads its result."""
    first, second = _marked(encoder), _marked(decoder)
    if first.opsets[""] != second.opsets[""]:
        raise UsageError(f"{listing([encoder.files[0], decoder.files[0]])} have different opsets: export them together")
    taken = {*second.producer, *second.used_constants}
    names = {name: f"encoder~{name}" for name in (*first.producer, *first.used_constants) if name in taken}
    first = with_names(first, names | _OF_THE_ENCODER)
    joined = replace(
        second,
        nodes=(*first.nodes, *second.nodes),
        inputs=tuple(name for name in dict.fromkeys([*first.inputs, *second.inputs]) if name not in first.outputs),
        outputs=(*second.outputs, *first.outputs),
        constants={**second.used_constants, **first.used_constants},
        opsets={**first.opsets, **second.opsets},
        declared={**second.declared, **first.declared},
    )
    side = _as_side(decoder, joined)
    side.files += encoder.files
    return side


def _marked(side: OnnxSide, graph: Graph | None = None) -> Graph:
    """Give the side's graph, or one made from it, with the name of its file on each node."""
    graph = graph or side.graph
    return replace(graph, nodes=tuple(node.marked(FILE_KEY, side.files[0].name) for node in graph.nodes))


def _as_side(like: OnnxSide, graph: Graph) -> OnnxSide:
    """Save a graph, so that its runtime keeps one session for it. Saving drops the marks, so they are put back."""
    side = like.reloaded(like.model, graph)
    saved = zip(side.graph.nodes, graph.nodes, strict=True)
    nodes = tuple(Node(node.marked(FILE_KEY, old.metadata[FILE_KEY]).proto, old.label) for node, old in saved)
    side.graph, side.files, side.is_assembled = replace(side.graph, nodes=nodes), like.files, True
    return side

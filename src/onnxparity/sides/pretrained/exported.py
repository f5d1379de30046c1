"""The ONNX files of a folder as one model: a graph for the first step of decoding, and one for the later steps.

The first holds the encoder too. Its inputs are the encoder's, as `encoder_input_ids` and `encoder_attention_mask` or
as `input_features`, and the decoder's `input_ids`. The graphs serve to locate a fault. A side's own runs go through
the files, as `shipped.py` has it.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxparity.errors import RunError, UsageError
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.edit import renamed, with_constants, with_names
from onnxparity.graph.load import graph_from
from onnxparity.graph.model import FILE_KEY, in_order
from onnxparity.sides.engine import Engine
from onnxparity.sides.folder import Folder, onnx_files
from onnxparity.sides.pretrained.dialect import GENAI_ENCODER, in_the_usual_form
from onnxparity.sides.pretrained.shipped import OF_THE_ENCODER, PAST, SWITCH, DecodingStep, cross_caches, switch_of
from onnxparity.sides.side import OnnxSide
from onnxparity.wording import listing

_PARTS = ("decoder_model_merged", "decoder_model", "model", "decoder_with_past_model", "encoder_model")
"""The first three can take the first step of decoding, and the earliest of them does."""


def exported_side(folder: Folder, open_file: Callable[[Path], OnnxSide], variant: str | None = None) -> OnnxSide:
    """Open the files that the folder's maker would run, or those whose names end in `variant`."""
    files = _by_part(folder, variant)
    first, later = _decoder(folder, files, lambda path: in_the_usual_form(open_file(path)))
    if "encoder_model" in files:
        encoder = in_the_usual_form(open_file(files["encoder_model"]).in_its_own_session(), GENAI_ENCODER)
        # onnxruntime-genai's encoder makes the decoder's cache of it, so one decoder takes every step.
        later = later or (first if cross_caches(encoder.outputs) else None)
        first = _behind(encoder, first)
    elif "encoder_hidden_states" in first.inputs:
        raise UsageError(f"{folder.path} lacks encoder_model.onnx, whose result its decoder takes")
    return replace(first, folder=folder, later=later, files=tuple(dict.fromkeys([*first.files, *folder.files])))


def _by_part(folder: Folder, variant: str | None) -> dict[str, Path]:
    """Find the file for each part of the model. The files of one variant, such as "q4", have it as their ending."""
    if "filename" in folder.settings and not variant:
        named = {"model": folder.settings, "encoder_model": folder.settings.get("encoder", {})}
        return {part: folder.path / Path(own["filename"]).name for part, own in named.items() if "filename" in own}
    variants: dict[str, dict[str, Path]] = {}
    for path in onnx_files(folder.path):
        part = next((part for part in _PARTS if path.stem.startswith(part)), "model")
        variants.setdefault(path.stem.removeprefix(part).lstrip("_"), {})[part] = path
    if (variant or "") in variants or (len(variants) < 2 and not variant):
        return variants.get(variant or "") or next(iter(variants.values()), {})
    lacking = f"no variant {variant}" if variant else "several variants of a model"
    choices = listing(filter(None, variants), 12, last="or")
    raise UsageError(f"{folder.path} holds {lacking}: name one file, or add @ort:variant= with {choices}")


def _decoder(
    folder: Folder, files: dict[str, Path], open_file: Callable[[Path], OnnxSide]
) -> tuple[OnnxSide, OnnxSide | None]:
    """Open the model for the first step and, if that is another, the one for the later steps."""
    if not (part := next((part for part in _PARTS[:3] if part in files), None)):
        raise UsageError(f"{folder.path} has no model.onnx or decoder_model.onnx")
    side = open_file(files[part])
    if SWITCH in side.inputs:
        return _branch(side, uses_cache=False), _branch(side, uses_cache=True)
    if part == "decoder_model" and "decoder_with_past_model" in files:
        later = open_file(files["decoder_with_past_model"])
        return _as_side(side, _marked(side), DecodingStep(side)), _as_side(later, _marked(later), DecodingStep(later))
    return side, None


def _branch(side: OnnxSide, *, uses_cache: bool) -> OnnxSide:
    """Fix a merged decoder's switch, and put the branch that it then takes in its If's place."""
    switch = Constant.of(switch_of(side, uses_cache))
    inputs = tuple(name for name in side.graph.inputs if name != SWITCH)
    graph = replace(with_constants(side.graph, {SWITCH: switch}), inputs=inputs)
    for node in side.graph.downstream([SWITCH]):
        if node.op == "If" and node.inputs[0] not in graph.variable:
            graph = _without_if(graph, node, side.engine)
    # The cached branch gives empty stand-ins for the encoder's cache.
    kept = graph.cut(output for output in graph.outputs if output in graph.variable or "encoder" not in output)
    # A later step is given its cache even if it does not read it, so that it gets only the latest token.
    inputs = tuple(name for name in inputs if uses_cache or name in kept.inputs or not name.startswith(PAST))
    return _as_side(side, _marked(side, replace(kept, inputs=inputs)), DecodingStep(side, uses_cache=uses_cache))


def _without_if(graph: Graph, node: Node, engine: Engine) -> Graph:
    """Put the branch that a fixed condition picks in the If's place. A malformed If stays as it is."""
    condition = node.inputs[0]
    try:
        if condition in graph.constants:
            holds = graph.constants[condition].array()
        else:
            holds = engine.unoptimized().run(graph.cut([condition]), {})[condition]
    except RunError:
        return graph
    branch = node.attributes.get("then_branch" if holds.all() else "else_branch")
    if branch is None or len(branch.output) != len(node.outputs):
        return graph
    body = graph_from(branch, graph)
    body = renamed(replace(body, outputs=()), dict(zip(body.outputs, node.outputs, strict=True)))
    nodes = in_order([*(other for other in graph.nodes if other is not node), *body.nodes])
    return replace(graph, nodes=nodes, constants={**graph.constants, **body.constants})


def _behind(encoder: OnnxSide, decoder: OnnxSide) -> OnnxSide:
    """Join an encoder and the decoder that reads its result."""
    first, second = _marked(encoder), _marked(decoder)
    if first.opsets[""] != second.opsets[""]:
        raise UsageError(f"{listing([encoder.files[0], decoder.files[0]])} have different opsets: export them together")
    taken = {*second.producer, *second.used_constants}
    names = {name: f"encoder~{name}" for name in (*first.producer, *first.used_constants) if name in taken}
    first = with_names(first, names | OF_THE_ENCODER)
    second = with_names(second, cross_caches(first.outputs))
    joined = replace(
        second,
        nodes=(*first.nodes, *second.nodes),
        inputs=tuple(name for name in dict.fromkeys([*first.inputs, *second.inputs]) if name not in first.outputs),
        outputs=(*second.outputs, *first.outputs),
        constants={**second.used_constants, **first.used_constants},
        opsets={**first.opsets, **second.opsets},
        declared={**second.declared, **first.declared},
    )
    shipped = decoder.shipped if isinstance(decoder.shipped, DecodingStep) else DecodingStep(decoder)
    side = _as_side(decoder, joined, replace(shipped, encoder=encoder))
    return replace(side, files=side.files + encoder.files)


def _marked(side: OnnxSide, graph: Graph | None = None) -> Graph:
    """Give the side's graph, or one made from it, with the name of its file on each node."""
    graph = graph or side.graph
    return replace(graph, nodes=tuple(node.marked(FILE_KEY, side.files[0].name) for node in graph.nodes))


def _as_side(like: OnnxSide, graph: Graph, shipped: DecodingStep) -> OnnxSide:
    """Make a side whose graph stands for these files. Saving the graph drops the marks, so they are put back."""
    side = like.reloaded(like.model, graph)
    saved = zip(side.graph.nodes, graph.nodes, strict=True)
    nodes = tuple(Node(node.marked(FILE_KEY, old.metadata[FILE_KEY]).proto, old.label) for node, old in saved)
    return replace(side, graph=replace(side.graph, nodes=nodes), files=like.files, is_assembled=True, shipped=shipped)

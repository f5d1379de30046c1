"""Inlining a model's local functions, so that a fault in one can be located."""

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter

import onnx
import onnx.inliner

from onnxparity.errors import UsageError
from onnxparity.graph.node import FUNCTION_KEY, LABEL_KEY, all_nodes, label_of
from onnxparity.limits import MAX_INLINED_BYTES, MAX_INLINED_NODES

_Id = tuple[str, str, str]
"""A function's domain, name and overload."""


def inlined(model: onnx.ModelProto, name: object) -> onnx.ModelProto:
    """Give the model without functions, or as it is if they are invalid. Refuses one that would grow too large."""
    if not model.functions:
        return model
    marked = onnx.ModelProto.FromString(model.SerializeToString())
    functions = {(each.domain, each.name, each.overload): each for each in marked.functions}
    try:
        _check_size(marked, functions, name)
    except CycleError:
        return model  # the validity check says what is wrong with its functions
    for function in marked.functions:
        for node in all_nodes(function.node):  # the inliner renames nodes, and findings need the user's names
            node.metadata_props.add(key=LABEL_KEY, value=label_of(node))
            node.metadata_props.add(key=FUNCTION_KEY, value=function.name)
        imported = {entry.domain for entry in marked.opset_import}
        marked.opset_import.extend(entry for entry in function.opset_import if entry.domain not in imported)
    if any(function.attribute_proto for function in marked.functions):
        _spell_out_defaults(marked, functions)
    try:
        return onnx.inliner.inline_local_functions(marked, convert_version=True)
    except (onnx.checker.ValidationError, RuntimeError):
        return model


def _callee(node: onnx.NodeProto) -> _Id:
    return node.domain, node.op_type, node.overload


def _check_size(model: onnx.ModelProto, functions: dict[_Id, onnx.FunctionProto], name: object) -> None:
    """Count what inlining would make. Functions that each call the next twice double it at every level."""
    calls = {key: functions.keys() & map(_callee, all_nodes(each.node)) for key, each in functions.items()}
    callees_first = list(TopologicalSorter(calls).static_order())

    def total(size_of: Callable[[onnx.NodeProto], int]) -> int:
        sizes: dict[_Id, int] = {}
        for key in callees_first:
            sizes[key] = sum(sizes.get(_callee(node)) or size_of(node) for node in all_nodes(functions[key].node))
        return sum(sizes.get(_callee(node), 0) for node in all_nodes(model.graph.node))

    if total(lambda _: 1) > MAX_INLINED_NODES or total(onnx.NodeProto.ByteSize) > MAX_INLINED_BYTES:
        limit = f"{MAX_INLINED_NODES:,} nodes or {MAX_INLINED_BYTES >> 30} GiB"
        raise UsageError(f"the local functions of {name} expand to more than {limit}, which is the limit")


def _spell_out_defaults(model: onnx.ModelProto, functions: dict[_Id, onnx.FunctionProto]) -> None:
    """Write each default into the calls that rely on it, as onnx's inliner ignores defaults.

    A call inside a function may pass on an attribute that only some callers give. So each function is copied for
    each set of attributes that it is given.
    """
    copies: dict[tuple[_Id, frozenset[str]], onnx.FunctionProto] = {}
    waiting: list[tuple[Iterable[onnx.NodeProto], frozenset[str]]] = [(model.graph.node, frozenset())]
    while waiting:
        nodes, available = waiting.pop()
        for call in [node for node in all_nodes(nodes) if _callee(node) in functions]:
            function = functions[_callee(call)]
            given = [each for each in call.attribute if not each.ref_attr_name or each.ref_attr_name in available]
            attributes = {each.name: each for each in (*function.attribute_proto, *given)}
            stale = len(call.attribute)
            call.attribute.extend(attributes.values())
            del call.attribute[:stale]
            if (key := (_callee(call), frozenset(attributes))) not in copies:
                copies[key] = model.functions.add()
                copies[key].CopyFrom(function)
                copies[key].name = f"{function.name}~{len(copies)}"
                waiting.append((copies[key].node, key[1]))
            call.op_type = copies[key].name

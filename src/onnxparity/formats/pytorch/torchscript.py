"""Recording a scripted or traced module, which takes no hooks and hides its operations from Python.

A copy of its graph is run in its place, with a call back into Python around each operation and each submodule.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch

# A scripted node names its place as a traceback does, and a traced one lists a whole stack.
_PLACE = re.compile(r'File "(.+)", line (\d+)|^(\S.*?)\((\d+)\): ', re.MULTILINE)
_callbacks: list[Callable[[Any], None]] = []


@lru_cache(maxsize=None)
def _library() -> Any:
    """Define the operator that calls back. It has no result, so it must claim side effects to be kept in its place."""
    library = torch.library.Library("onnxparity", "FRAGMENT")
    library.define("call_back(int index, Any values) -> ()", alias_analysis="CONSERVATIVE")
    library.impl("call_back", lambda index, values: _callbacks[index](values), "CompositeImplicitAutograd")
    return library


@contextmanager
def instrumented(module: Any, path: str, recorder: Any) -> Iterator[None]:
    """Make the module's `forward` report to the recorder. `path` is the module's own."""
    _library()
    first, original = len(_callbacks), module.forward
    function = _Instrumenter(module, path, recorder).function()

    def forward(*args: Any, **kwargs: Any) -> Any:
        later = original.schema.arguments[1 + len(args) :]
        values = [*args, *(kwargs.get(each.name, each.default_value) for each in later)]
        recorder.enter(path, values)
        with torch.jit.optimized_execution(False):
            result = function(module._c, *values)
        recorder.leave(result)
        return result

    vars(module)["forward"] = forward
    try:
        yield
    finally:
        vars(module)["forward"] = original
        del _callbacks[first:]


def named_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """List a module's parameters and buffers, and those that freezing has made constants of its graph."""
    is_script = isinstance(module, torch.jit.ScriptModule) and module._c._has_method("forward")
    constants = [node.output() for node in _nodes(module.graph) if node.kind() == "prim::Constant"] if is_script else []
    frozen = [(re.sub(r"^self\.", "", each.debugName()), each.toIValue()) for each in constants]
    return [*module.named_parameters(), *module.named_buffers(), *(each for each in frozen if torch.is_tensor(each[1]))]


class _Instrumenter:
    def __init__(self, module: Any, path: str, recorder: Any) -> None:
        self._module, self._path, self._recorder = module, path, recorder
        self._graph = module.forward.graph.copy()
        self._submodules = dict(module.named_modules(remove_duplicate=False))

    def function(self) -> Any:
        # PyTorch's own inlining forgets which submodule a node inside a loop came from.
        while calls := [node for node in _nodes(self._graph) if self._callee(node) is not None]:
            for call in calls:
                self._inline(call)
        torch._C._jit_pass_inline(self._graph)
        for node in _nodes(self._graph):
            namespace, _, name = node.kind().partition("::")
            if namespace not in ("prim", "onnxparity") and any("Tensor" in str(each.type()) for each in node.outputs()):
                self._call_back(node, self._recorder.before_operation, node.inputs())
                after = partial(self._recorder.after_operation, name, _places(node))
                for each in reversed(self._call_back(node, after, node.outputs())):
                    each.moveAfter(node)
        return torch._C._create_function_from_graph("forward", self._graph)

    def _callee(self, node: Any) -> str | None:
        """Give the path of the submodule whose method a node calls; None for any other node."""
        if node.kind() != "prim::CallMethod":
            return None
        names: list[str] = []
        value = node.inputsAt(0)
        while value.node().kind() == "prim::GetAttr":
            names.insert(0, value.node().s("name"))
            value = value.node().input()
        path = ".".join(names)
        return path if value is next(self._graph.inputs()) and path in self._submodules else None

    def _inline(self, call: Any) -> None:
        callee = self._submodules[self._callee(call)]
        path = ".".join(filter(None, [self._path, self._callee(call)]))
        self._call_back(call, partial(self._recorder.enter, path, places=_places(call)), list(call.inputs())[1:])
        with self._graph.insert_point_guard(call):
            (result,) = self._graph.insertGraph(callee._c._get_method(call.s("name")).graph, list(call.inputs()))
        self._call_back(call, self._recorder.leave, [result])
        call.output().replaceAllUsesWith(result)
        call.destroy()

    def _call_back(self, before: Any, callback: Callable[[Any], None], values: Any) -> list[Any]:
        """Insert the nodes that pass these values to a function, and give them."""
        plain = [value for value in values if not isinstance(value.type(), torch._C.ClassType)]
        with self._graph.insert_point_guard(before):
            index = self._graph.insertConstant(len(_callbacks))
            packing = self._graph.insertNode(self._graph.create("prim::TupleConstruct", plain))
            packing.output().setType(torch._C.TupleType([value.type() for value in plain]))
            call = self._graph.insertNode(self._graph.create("onnxparity::call_back", [index, packing.output()], 0))
        _callbacks.append(callback)
        return [packing, call]


def _nodes(block: Any) -> list[Any]:
    return [each for node in block.nodes() for each in (node, *(n for inner in node.blocks() for n in _nodes(inner)))]


def _places(node: Any) -> list[str]:
    """List the lines of source that a node comes from, innermost first."""
    return [":".join(filter(None, groups)) for groups in _PLACE.findall(node.sourceRange())]

"""Loading, checking, cutting and splicing ONNX graphs. Nothing here runs one."""

from onnxparity.graph.model import Constant, Graph, Node

__all__ = ["Constant", "Graph", "Node"]

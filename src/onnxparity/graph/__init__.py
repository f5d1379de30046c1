"""Loading, checking, cutting and splicing ONNX graphs. Nothing here runs one."""

from onnxparity.graph.constant import Constant
from onnxparity.graph.model import Graph
from onnxparity.graph.node import Node

__all__ = ["Constant", "Graph", "Node"]

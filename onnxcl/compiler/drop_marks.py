"""Forget what only differentiation needed to know."""

from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Marked


def drop_marks(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Marked) for node in graph.nodes):
        return graph
    return graph.rewrite(lambda node, inputs: inputs[0] if isinstance(node.op, Marked) else None)

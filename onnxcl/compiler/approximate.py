"""Cheaper functions, for the precisions whose own rounding is far coarser than the difference."""

from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Map
from onnxcl.graph.tensor import Tensor


def approximate(graph: Graph) -> Graph:
    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if node.op != Map("erf") or node.dtype != FLOAT32:
            return None
        (x,) = inputs
        if x.op == Map("div") and x.inputs[1].value is not None:  # as GELU has it
            x = x.inputs[0] * (1 / x.inputs[1])
        return x.map("quick_erf")

    return graph.rewrite(rule)

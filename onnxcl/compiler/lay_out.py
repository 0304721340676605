"""Bring the graph into the forms that the templates take."""

from __future__ import annotations

from onnxcl.codegen.contraction import Contract
from onnxcl.compiler.convolutions import convolution, correlation
from onnxcl.compiler.long_sums import in_steps
from onnxcl.compiler.products import matmul
from onnxcl.graph.dtypes import is_integer
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Cast, Concat, Constant, Conv, Copy, Correlate, Input, MatMul, Reduce
from onnxcl.graph.recurrence import Outcome
from onnxcl.graph.tensor import Tensor, concat
from onnxcl.plan.target import Target

_CONCAT_PARTS = 16  # a kernel's arguments are limited


def lay_out(graph: Graph, target: Target) -> Graph:
    truncated = {node.inputs[0].base for node in graph.nodes if isinstance(node.op, Cast) and is_integer(node.dtype)}

    def products(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if isinstance(node.op, MatMul):
            result = matmul(inputs[0], inputs[1], target)
        elif isinstance(node.op, Conv):
            result = convolution(node.op, inputs[0], inputs[1], target, is_exact=node in truncated)
        elif isinstance(node.op, Correlate):
            result = correlation(node.op, inputs[0], inputs[1], target)
        else:
            return None
        return result.reshape(node.shape).cast(node.dtype)

    return _own_outputs(graph.rewrite(products).rewrite(_split))


def _split(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
    """What is too wide or too long for one kernel goes in steps."""
    op = node.op
    if isinstance(op, Concat):
        while len(inputs) > _CONCAT_PARTS:
            inputs = [concat(inputs[i : i + _CONCAT_PARTS], op.axis) for i in range(0, len(inputs), _CONCAT_PARTS)]
        return concat(inputs, op.axis)
    return in_steps(op, inputs[0]).reshape(node.shape).cast(node.dtype) if isinstance(op, Reduce) else None


def _own_outputs(graph: Graph) -> Graph:
    """Each output is written by a kernel, into a buffer of its own and at its full precision."""
    contractions = (node for node in graph.nodes if isinstance(node.op, Contract) and node.op.tile.unit != "fma")
    taken = {x.base for node in contractions for x in node.inputs}
    outputs: dict[str, Tensor] = {}
    for name, x in graph.outputs.items():
        if x in taken or isinstance(x.op, Input | Constant | Outcome):
            x = Tensor(Copy(name), (x,), x.spec, x.origin)
        taken.add(x)
        outputs[name] = x
    return Graph(outputs)

"""Bring the graph into the forms that the templates take."""

from __future__ import annotations

import math

from onnxcl.codegen.contraction import Contract
from onnxcl.compiler.products import convolution, matmul
from onnxcl.graph.dims import hint, product
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Concat, Constant, Conv, Copy, Input, MatMul, Reduce
from onnxcl.graph.recurrence import Outcome
from onnxcl.graph.tensor import Tensor, concat
from onnxcl.plan.target import Target

_CONCAT_PARTS = 16  # a kernel's arguments are limited
_LONG_SUM = 16384  # elements; a longer sum loses accuracy in one accumulator


def lay_out(graph: Graph, target: Target) -> Graph:
    def products(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if isinstance(node.op, MatMul):
            return matmul(inputs[0], inputs[1], target).reshape(node.shape).cast(node.dtype)
        if isinstance(node.op, Conv):
            return convolution(node.op, inputs[0], inputs[1], target).reshape(node.shape).cast(node.dtype)
        return None

    return _own_outputs(graph.rewrite(products).rewrite(_split))


def _split(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
    """What is too wide or too long for one kernel goes in steps."""
    op = node.op
    if isinstance(op, Concat):
        while len(inputs) > _CONCAT_PARTS:
            inputs = [concat(inputs[i : i + _CONCAT_PARTS], op.axis) for i in range(0, len(inputs), _CONCAT_PARTS)]
        return concat(inputs, op.axis)
    if not isinstance(op, Reduce) or (length := hint(product(inputs[0].shape[axis] for axis in op.axes))) <= _LONG_SUM:
        return None
    # The first step folds about the square root of the length: whole axes from the inside out, then a part of one.
    x, wanted, inner = inputs[0].widen(), math.isqrt(length), 1
    for axis in reversed(op.axes):
        if inner * hint(x.shape[axis]) >= 2 * wanted:
            break
        inner *= hint(x.shape[axis])
    part = 1 << (wanted // inner).bit_length()
    x = x.pad_to_multiple(axis, part, op.from_nothing(x.dtype))
    x = x.reshape((*x.shape[:axis], x.shape[axis] // part, part, *x.shape[axis + 1 :]))
    x = x.reduce(op.function, [a + 1 for a in op.axes if a >= axis], keepdims=True)
    return x.reduce(op.function, [a for a in op.axes if a <= axis], keepdims=True).reshape(node.shape).cast(node.dtype)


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

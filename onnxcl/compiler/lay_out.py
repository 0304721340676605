"""Bring the graph into the forms that the templates take."""

from __future__ import annotations

from onnxcl.codegen.contraction import Contract
from onnxcl.compiler.products import convolution, matmul
from onnxcl.graph.dims import assume, hint, product
from onnxcl.graph.dtypes import widened
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Concat, Constant, Conv, Copy, Input, MatMul, Reduce
from onnxcl.graph.recurrence import Outcome
from onnxcl.graph.tensor import Tensor, concat
from onnxcl.plan.target import Target

_CONCAT_PARTS = 16  # a kernel's arguments are limited
_LONG_SUM = 16384  # elements; a longer sum loses accuracy in one accumulator
_PART = 256  # elements that each step of a long sum folds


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
    if not isinstance(op, Reduce):
        return None
    x, axes, longest = inputs[0], list(op.axes), _LONG_SUM
    while hint(terms := product(x.shape[axis] for axis in axes)) > longest:
        # Fold a part at a time: whole axes from the inside out, then a piece of one.
        inner, longest = 1, 4 * _PART
        for axis in reversed(axes):
            if inner * hint(x.shape[axis]) > _PART:
                break
            inner *= hint(x.shape[axis])
        piece = 1 << (_PART // inner).bit_length() - 1
        x = x.widen().pad_to_multiple(axis, piece, op.from_nothing(widened(x.dtype)))
        x = x.reshape((*x.shape[:axis], x.shape[axis] // piece, piece, *x.shape[axis + 1 :]))
        x = x.reduce(op.function, [a + 1 for a in axes if a >= axis])
        axes = [a for a in axes if a <= axis]
    if op.function == "add":
        assume(4 * _LONG_SUM - terms)  # the steps decide its accuracy too, so a far longer sum is planned again
    return x.reduce(op.function, axes, keepdims=True).reshape(node.shape).cast(node.dtype)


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

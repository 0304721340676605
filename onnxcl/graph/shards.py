"""Making a graph's nodes again for some of the batch's rows, as its `Sharding` allows."""

from typing import TypeAlias

from onnxcl.graph.dims import Dim, divide
from onnxcl.graph.primitives import Constant, Gather, Input, Reduce, replaced
from onnxcl.graph.sharding import Layout, Sharding
from onnxcl.graph.tensor import Tensor, iota
from onnxcl.graph.views import Broadcast, Permute, Reshape, Slice

Piece: TypeAlias = tuple[Tensor, Layout | None]  # a node's shard, or all of it


def needs(sharding: Sharding, piece: Piece) -> list[Piece]:
    node, operands = piece[0], sharding.operands(*piece)
    return [(node, None)] if operands is None else list(zip(node.inputs, operands, strict=True))


def repeats(x: Tensor, layout: Layout) -> Dim:
    """How often the rows come round along their axis."""
    return divide(x.shape[layout.axis], layout.rows * layout.run)[0]


def rebuilt(node: Tensor, inputs: list[Tensor], layout: Layout | None, source: Layout | None, count: Dim) -> Tensor:
    """The node's primitive, for `count` rows. `source` is the layout of its first input."""
    op = node.op
    if isinstance(op, Constant):  # a large one is known by its address, which differs in another process
        return Tensor.of(op.value, op.dtype)
    if isinstance(op, Reduce):
        return inputs[0].reduce(op.function, op.axes, keepdims=True)
    if layout is None:
        return Tensor.make(op, *inputs)

    def scaled(size: Dim) -> Dim:
        return divide(size, layout.rows)[0] * count

    shape = replaced(node.shape, layout.axis, scaled(node.shape[layout.axis]))
    if isinstance(op, Input):
        return Tensor.make(Input(op.name, shape, op.dtype))
    if isinstance(op, Reshape):
        return inputs[0].reshape(shape)
    if isinstance(op, Broadcast):
        return inputs[0].broadcast_to(shape)
    if isinstance(op, Permute):
        return inputs[0].permute(op.order)
    if isinstance(op, Slice) and op.axis == layout.axis:
        return inputs[0].slice(op.axis, scaled(op.start), scaled(op.size))
    if isinstance(op, Gather) and source and 0 <= (number := source.axis - op.axis) < len(inputs) - 1:
        index = inputs[1 + number]  # which counts the batch's rows, and must count the shard's
        inputs[1 + number] = iota(index.size, index.dtype).reshape(index.shape)
    return Tensor.make(op, *inputs)

"""Operations that read a shape, or give the same elements another."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnxcl.converters.handlers.values import Value, translates


@translates("Reshape")
def reshape(x: Value, shape: Value, *, result_shape: list[int] | None) -> Value | None:
    """A size of 0 makes an empty axis. Without `allowzero`, ONNX would keep the size that the axis had."""
    if shape.has_rank and shape.rank == 0:
        return x.reshape(shape.cast(np.int64).reshape(1))
    if (known := shape.known) is not None and 0 not in known:
        return None
    if known is not None and -1 in known:  # ONNX forbids it beside a 0. TensorFlow leaves the empty axes out of account
        shape = shape.equal(-1).where(x.sizes().at_least(1).product() / int(known.clip(1).prod()), shape.cast(np.int64))
    result = x.apply("Reshape", shape.cast(np.int64), allowzero=1)
    if result_shape is not None:  # the optimiser needs it, and ONNX cannot infer it
        x.graph.set_shape(result.name, result_shape)
    return result


def find_flattening(graph: Any, nodes: list[Any]) -> list[Any]:
    """A rewriter: `tf.reshape(x, [tf.shape(x)[0], -1])` is one Flatten."""
    for node in nodes:
        if node.type == "Reshape" and node.inputs[1].type == "Pack" and len(node.inputs[1].input) == 2:
            first, rest = node.inputs[1].inputs
            if _is_batch_size(graph, first, node.input[0]) and Value(graph, rest.output[0], "").known == -1:
                node.type = "Flatten"
                graph.replace_inputs(node, node.input[:1])
    return nodes


def _is_batch_size(graph: Any, node: Any, tensor: str) -> bool:
    if node.type != "StridedSlice" or (node.inputs[0].type, node.inputs[0].input) != ("Shape", [tensor]):
        return False
    begin = Value(graph, node.input[1], "").known
    return begin is not None and begin.tolist() == [0]


@translates("Squeeze")
def squeeze(x: Value, *, squeeze_dims: list[int] | None = None) -> Value | None:
    """TensorFlow lets an axis be named twice."""
    if not squeeze_dims or not x.has_rank or x.rank == 0:
        return None
    return x.apply("Squeeze", sorted({axis % x.rank for axis in squeeze_dims}))


@translates("Transpose")
def transpose(x: Value, order: Value | None = None) -> Value | None:
    if order is None:
        return None
    if (axes := order.known) is not None:
        return None if (axes >= 0).all() else x.transpose(*(axes % axes.size).tolist())
    # ONNX wants the order as an attribute, so each element is looked up by its coordinates.
    sizes, steps = x.sizes().apply("Gather", order), strides(x.sizes()).apply("Gather", order)
    numbers, divisors = x.apply("Size").count_up().unsqueeze(1), sizes.at_least(1)
    coordinates = (numbers / strides(divisors)).apply("Mod", divisors)
    return x.reshape(-1).apply("Gather", (coordinates * steps).apply("ReduceSum", [1], keepdims=0)).reshape(sizes)


def strides(shape: Value) -> Value:
    axes = shape.sizes().count_up()
    return (axes.unsqueeze(1) < axes).where(shape, 1).apply("ReduceProd", [1], keepdims=0)


@translates("Snapshot", "PreventGradient", "Print")
def identity(x: Value, *_printed: Value) -> Value:
    """An export does not print."""
    return x


@translates("Rank")
def rank(x: Value) -> Value:
    return x.sizes().sizes().reshape().cast(np.int32)


@translates("ShapeN")
def shapes(*tensors: Value, result_dtype: DTypeLike) -> list[Value]:
    return [x.sizes().cast(result_dtype) for x in tensors]


@translates("BroadcastArgs")
def broadcast_shapes(first: Value, second: Value) -> Value:
    first, second = _aligned(first, second)
    return first.equal(1).where(second, first)


@translates("BroadcastGradientArgs")
def broadcast_axes(first: Value, second: Value) -> list[Value]:
    """For each shape, the axes over which its gradient is summed: those of size 1, unless the two are equal."""
    one, other = _aligned(first.cast(np.int64), second.cast(np.int64))
    differ = abs(first.sizes() - second.sizes()) + abs(one - other).apply("ReduceSum") > 0
    return [(x.equal(1) & differ).apply("NonZero").reshape(-1).cast(first.dtype) for x in (one, other)]


def _aligned(first: Value, second: Value) -> list[Value]:
    """Two shapes, of which the shorter gets leading ones."""
    length = first.sizes().apply("Max", second.sizes())
    return [x.apply("Pad", x.vector(length - x.sizes(), 0), 1) for x in (first, second)]

"""Operations that read a shape, or give the same elements another."""

import numpy as np
from onnx import TensorProto

from onnxcl.converters.handlers.values import Value, translates


@translates("Reshape")
def reshape(x: Value, shape: Value) -> Value | None:
    """A size of 0 makes an empty axis. Without `allowzero`, ONNX would keep the size that the axis had."""
    if shape.graph.get_rank(shape.name) == 0:
        return x.reshape(shape.cast(np.int64).reshape(1))
    if (known := shape.known) is not None and 0 not in known:
        return None
    return x.apply("Reshape", shape.cast(np.int64), allowzero=1)


@translates("Squeeze")
def squeeze(x: Value, *, squeeze_dims: list[int] | None = None) -> Value | None:
    """TensorFlow lets an axis be named twice."""
    if not squeeze_dims or not (rank := x.graph.get_rank(x.name)):
        return None
    return x.apply("Squeeze", sorted({axis % rank for axis in squeeze_dims}))


@translates("Snapshot", "PreventGradient")
def identity(x: Value) -> Value:
    return x


@translates("Rank")
def rank(x: Value) -> Value:
    return x.sizes().sizes().reshape().cast(np.int32)


@translates("ShapeN")
def shapes(*tensors: Value, out_type: int = TensorProto.INT32) -> list[Value]:
    return [x.sizes().apply("Cast", to=out_type) for x in tensors]


@translates("BroadcastArgs")
def broadcast_shapes(first: Value, second: Value) -> Value:
    length = first.sizes().apply("Max", second.sizes())
    first, second = (x.apply("Pad", x.vector(length - x.sizes(), 0), 1) for x in (first, second))
    return first.equal(1).where(second, first)

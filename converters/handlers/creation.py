"""Tensors that are made from a few numbers."""

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto

from onnxcl.converters.handlers.values import Value, translates


@translates("ZerosLike")
def zeros_like(x: Value) -> Value | None:
    return _filled_like(x, 0)


@translates("OnesLike")
def ones_like(x: Value) -> Value | None:
    return _filled_like(x, 1)


def _filled_like(x: Value, number: int) -> Value | None:
    """ConstantOfShape, which tf2onnx uses, lacks bfloat16."""
    is_bfloat16 = x.graph.get_dtype(x.name) == TensorProto.BFLOAT16
    return x.constant(number, x.dtype).apply("Expand", x.sizes()) if is_bfloat16 else None


@translates("Empty")
def empty(shape: Value, *, result_dtype: DTypeLike) -> Value:
    return shape.constant(0, result_dtype).apply("Expand", shape.cast(np.int64))


@translates("Range")
def count(start: Value, limit: Value, step: Value) -> Value | None:
    """TensorFlow rounds the number of steps in the bounds' own type, and ONNX in float64: 0.3 / 0.1 may be above 3."""
    known = step.known
    divides_exactly = known is not None and step.dtype.itemsize >= 4 and abs(np.frexp(known)[0]) == 0.5
    if start.dtype.kind in "iu" or divides_exactly:
        return None
    distance = (_wide(limit) - _wide(start)).cast(start.dtype)
    steps = _wide((_wide(distance) / _wide(step)).cast(start.dtype)).apply("Ceil").cast(np.int64)
    return start + steps.count_up().cast(start.dtype) * step


def _wide(x: Value) -> Value:
    """Runtimes round a short float for certain only in a cast."""
    return x.cast(np.float32) if x.dtype.itemsize == 2 else x

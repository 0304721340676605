"""Tensors that are made from a few numbers."""

from functools import partial

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto

from onnxcl.converters.handlers.values import Value, translates


def _filled_like(number: int, x: Value) -> Value | None:
    """ConstantOfShape, which tf2onnx uses, lacks bfloat16."""
    return x.sizes().full(number, x.dtype) if x.graph.get_dtype(x.name) == TensorProto.BFLOAT16 else None


translates("ZerosLike")(partial(_filled_like, 0))
translates("OnesLike")(partial(_filled_like, 1))


@translates("Empty")
def empty(shape: Value, *, result_dtype: DTypeLike) -> Value:
    return shape.full(0, result_dtype)


@translates("Range")
def count(start: Value, limit: Value, step: Value) -> Value | None:
    """TensorFlow rounds the number of steps in the bounds' own type, and ONNX in float64: 0.3 / 0.1 may be above 3."""
    known = step.known
    divides_exactly = known is not None and step.dtype.itemsize >= 4 and abs(np.frexp(known)[0]) == 0.5
    if start.is_integer or divides_exactly:
        return None
    # Runtimes round a short float for certain only in a cast.
    distance = (limit.widened() - start.widened()).cast(start.dtype)
    steps = (distance.widened() / step.widened()).cast(start.dtype).widened().apply("Ceil").cast(np.int64)
    return start + steps.count_up().cast(start.dtype) * step

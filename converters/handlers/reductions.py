"""Reductions along axes. tf2onnx's sums, products and means are right as they are."""

from functools import partial

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from onnxcl.converters.handlers.values import Value, translates


def finite_limits(x: Value) -> tuple[float, float]:
    dtype = tf.as_dtype(x.dtype)  # NumPy does not know bfloat16's
    return dtype.min, dtype.max


def greatest(counts: Value) -> Value:
    """The greatest of 0 and an int64 vector's elements, as a vector."""
    if (known := counts.known) is not None:
        return counts.constant([known.max(initial=0)])
    return counts.vector(counts, 0).apply("ReduceMax")


def _reduced(operator: str, x: Value, axes: Value, keep_dims: int) -> Value:
    return x.apply(operator, axes.cast(np.int64).reshape(-1), keepdims=keep_dims, noop_with_empty_axes=1)


def _extreme(operator: str, x: Value, axes: Value, *, keep_dims: int = 0) -> Value | None:
    """ONNX lacks int16, and the extreme of nothing in a wider type would wrap on the way back."""
    if x.dtype != np.int16:
        return None
    return _reduced(operator, x.cast(np.int32), axes, keep_dims).apply("Clip", *finite_limits(x)).cast(x.dtype)


def _arg_extreme(extreme: str, x: Value, axis: Value, *, result_dtype: DTypeLike) -> Value:
    """TensorFlow looks for what lies beyond the opposite finite limit, so a NaN never wins."""
    if x.is_float:
        lowest, highest = finite_limits(x)
        x = (x > lowest).where(x, lowest) if extreme == "Max" else (x < highest).where(x, highest)
    x = x.cast(np.int32) if x.dtype == bool else x
    if (known := axis.known) is not None:
        return x.apply(f"Arg{extreme}", axis=known.item(), keepdims=0).cast(result_dtype)
    axes = axis.cast(np.int64).reshape(1)
    places = x.sizes().full(1).apply("CumSum", axes.reshape(), exclusive=1)
    hits = x.equal(x.apply(f"Reduce{extreme}", axes))
    return hits.where(places, x.sizes().product().reshape()).apply("ReduceMin", axes, keepdims=0).cast(result_dtype)


for _name in ("Max", "Min"):
    translates(_name)(partial(_extreme, f"Reduce{_name}"))
    translates(f"Arg{_name}")(partial(_arg_extreme, _name))


@translates("EuclideanNorm")
def euclidean_norm(x: Value, axes: Value, *, keep_dims: int = 0) -> Value:
    wide = x.widened() if x.is_float else x.cast(np.float64)
    return _reduced("ReduceSum", wide * wide, axes, keep_dims).apply("Sqrt").cast(x.dtype)

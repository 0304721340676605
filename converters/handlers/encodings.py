"""Numbers turned into categories, and categories into vectors or counts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from onnxcl.converters.handlers.segments import segment_sizes
from onnxcl.converters.handlers.values import Value, translates


@translates("Bucketize")
def bucketize(x: Value, *, boundaries: Sequence[float] = ()) -> Value:
    """How many boundaries a value is not below, which puts NaN in the last bucket."""
    x = x if x.dtype == np.float64 else x.cast(np.float32)
    below = x.unsqueeze(-1) < x.constant(boundaries, x.dtype)
    return below.apply("Not").cast(np.int32).apply("ReduceSum", [-1], keepdims=0)


@translates("OneHot")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    """A negative index is all `off` in TensorFlow, whereas ONNX's OneHot counts it from the end."""
    classes = depth.cast(np.int64).count_up()
    if axis != -1 and axis < indices.rank:
        classes = classes.unsqueeze(*range(1, indices.rank - axis + 1))
    return indices.cast(np.int64).unsqueeze(axis).equal(classes).where(on, off)


@translates("Bincount")
def bincount(bins: Value, size: Value, weights: Value) -> Value:
    return _count_in_rows(bins.reshape(1, bins.sizes().product()), size, weights).squeeze(0)


@translates("DenseBincount")
def dense_bincount(bins: Value, size: Value, weights: Value, *, binary_output: int = 0) -> Value:
    given = weights.constant([], weights.dtype) if binary_output else weights
    counts = _count_in_rows(bins, size, given) if bins.rank == 2 else bincount(bins, size, given)
    return (counts > 0).cast(weights.dtype) if binary_output else counts


def _count_in_rows(bins: Value, size: Value, weights: Value) -> Value:
    """Bins from `size` on go to a spare column, and a negative one is an error. Without weights, each counts 1."""
    bins, size, wide = bins.cast(np.int64), size.cast(np.int64).reshape(1), weights.widened().reshape(-1)
    count = bins.sizes().product()
    amounts = wide.apply("Concat", count.full(1, wide.dtype), axis=0).part(0, count).reshape(bins.sizes())
    zeros = size.vector(bins.size(0), size + 1).full(0, wide.dtype)
    places = (bins < 0).where(size + 1, bins.apply("Min", size))
    totals = zeros.apply("ScatterElements", places, amounts, axis=1, reduction="add")
    return totals.apply("Slice", [0], size, [1]).cast(weights.dtype)


@translates("HistogramFixedWidth")
def histogram(x: Value, limits: Value, size: Value, *, result_dtype: DTypeLike) -> Value:
    """In float64, as in TensorFlow, or a value at the edge of a bin would land in its neighbour."""
    low, high = (limits.cast(np.float64).entry(end) for end in (0, 1))
    count = size.cast(np.float64)
    bins = (x.cast(np.float64).reshape(-1) - low) / (high / count - low / count)
    return segment_sizes(bins.apply("Max", 0).apply("Min", count - 1).cast(np.int64), size).cast(result_dtype)

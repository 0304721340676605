"""Writing to the places that indices name."""

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("ScatterNd")
def scatter(indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str = "") -> Value:
    """Repeated indices add up, as in a confusion matrix."""
    zeros = updates.constant(0, updates.dtype).apply("Expand", shape.cast(np.int64))
    return _scattered(zeros, indices, updates, "add", bad_indices_policy)


@translates("TensorScatterUpdate")
def replace(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
    return _scattered(x, indices, updates, "none", bad_indices_policy)


@translates("TensorScatterAdd")
def add(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
    return _scattered(x, indices, updates, "add", bad_indices_policy)


@translates("TensorScatterSub")
def subtract(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
    return _scattered(x, indices, 0 - updates, "add", bad_indices_policy)


@translates("TensorScatterMax")
def maximum(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
    return _scattered(x, indices, _without_nan(updates, -np.inf), "max", bad_indices_policy)


@translates("TensorScatterMin")
def minimum(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
    return _scattered(x, indices, _without_nan(updates, np.inf), "min", bad_indices_policy)


def _without_nan(updates: Value, neutral: float) -> Value:
    """TensorFlow takes an update only if it compares as beyond the old value."""
    return updates if updates.dtype.kind in "biu" else updates.equal(updates).where(updates, neutral)


def _scattered(x: Value, indices: Value, updates: Value, reduction: str, policy: str) -> Value:
    indices = indices.cast(np.int64)
    if policy == "IGNORE":
        return _scattered(*with_spare_row(x, indices), updates, reduction, "").apply("Slice", [0], [-1], [0])
    # onnxruntime, which checks the export, cannot combine short floats.
    wide = np.float32 if reduction != "none" and x.dtype.name in ("float16", "bfloat16") else x.dtype
    return x.cast(wide).apply("ScatterND", indices, updates.cast(wide), reduction=reduction).cast(x.dtype)


def with_spare_row(x: Value, indices: Value) -> tuple[Value, Value]:
    """`x` with one more row of zeros, and the index vectors with those that are out of range sent there."""
    depth = indices.sizes(-1)
    outside = (indices < 0) | (indices >= x.sizes().part(0, depth))
    is_bad = outside.cast(np.int32).apply("ReduceSum", [-1]) > 0
    spare = x.sizes(0, 1).apply("Pad", x.vector(0, depth - 1))
    return x.apply("Pad", [0, 1], None, [0]), is_bad.where(spare, indices)


@translates("InvertPermutation")
def invert_permutation(order: Value) -> Value:
    return order.apply("ScatterElements", order, order.sizes().count_up().cast(order.dtype))

"""Writing to the places that indices name."""

from functools import partial

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("ScatterNd")
def scatter(indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str = "") -> Value:
    """Repeated indices add up, as in a confusion matrix."""
    return _scattered("add", shape.full(0, updates.dtype), indices, updates, bad_indices_policy=bad_indices_policy)


@translates("TensorScatterSub")
def subtract(x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
    return _scattered("add", x, indices, 0 - updates, bad_indices_policy=bad_indices_policy)


def _scattered(reduction: str, x: Value, indices: Value, updates: Value, *, bad_indices_policy: str = "") -> Value:
    indices = indices.cast(np.int64)
    if bad_indices_policy == "IGNORE":
        return _scattered(reduction, *with_spare_row(x, indices), updates).apply("Slice", [0], [-1], [0])
    if reduction in ("max", "min") and x.is_float:  # TensorFlow ignores an update that is NaN
        updates = updates.equal(updates).where(updates, -np.inf if reduction == "max" else np.inf)
    wide = x if reduction == "none" else x.widened()
    return wide.apply("ScatterND", indices, updates.cast(wide.dtype), reduction=reduction).cast(x.dtype)


for _name, _reduction in {"Update": "none", "Add": "add", "Max": "max", "Min": "min"}.items():
    translates(f"TensorScatter{_name}")(partial(_scattered, _reduction))


def with_spare_row(x: Value, indices: Value) -> tuple[Value, Value]:
    """`x` with one more row of zeros, and the index vectors with those that are out of range sent there."""
    depth = indices.size(-1)
    outside = (indices < 0) | (indices >= x.sizes().part(0, depth))
    is_bad = outside.cast(np.int32).apply("ReduceSum", [-1]) > 0
    spare = x.size(0).apply("Pad", x.vector(0, depth - 1))
    return x.apply("Pad", [0, 1], None, [0]), is_bad.where(spare, indices)


@translates("InvertPermutation")
def invert_permutation(order: Value) -> Value:
    return order.apply("ScatterElements", order, order.sizes().count_up().cast(order.dtype))

"""Sorting, searching and distinct values."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from onnxcl.converters.handlers.joining import sizes_around
from onnxcl.converters.handlers.scans import scan
from onnxcl.converters.handlers.values import Value, translates


def ascending(x: Value) -> list[Value]:
    """The values in order along the last axis, and their places in `x`. Equal ones keep their order."""
    return x.several(2, "TopK", x.size(-1), largest=0)


@translates("TopKV2")
def top_k(x: Value, k: Value, *, result_types: Sequence[DTypeLike]) -> list[Value]:
    """tf2onnx compares everything as float32."""
    values, places = x.several(2, "TopK", k.cast(np.int64).reshape(1))
    return [values, places.cast(result_types[1])]


@translates("NthElement")
def nth_element(x: Value, n: Value, *, reverse: int = 0) -> Value:
    values, _ = x.several(2, "TopK", n.cast(np.int64).reshape(1) + 1, largest=reverse)
    return values.pick(-1, axis=-1)


@translates("Unique", "UniqueWithCounts", "UniqueV2", "UniqueWithCountsV2")
def unique(x: Value, axes: Value | None = None, *, result_types: Sequence[DTypeLike]) -> list[Value]:
    """Always along an axis, since each NaN then stays a value of its own, as in TensorFlow."""
    keys = x.cast(np.int64) if x.dtype.kind in "biu" else x.widened()  # the types that onnxruntime has
    if axes is None or axes.shape == [0] or x.rank == 1:
        values, _, groups, counts = keys.several(4, "Unique", axis=0, sorted=0)
    else:
        around = sizes_around(x, axes)
        folded = around.fold(keys)
        rows = folded.transpose(1, 0, 2).apply("Flatten").apply("Pad", [0, 0, 0, 1])  # onnxruntime aborts on empty rows
        _, firsts, groups, counts = rows.several(4, "Unique", axis=0, sorted=0)
        values = around.unfold(folded.apply("Gather", firsts, axis=1))
    return [result.cast(dtype) for result, dtype in zip((values, groups, counts), result_types, strict=False)]


@translates("LowerBound")
def lower_bound(tables: Value, values: Value, *, result_dtype: DTypeLike) -> Value:
    return _bisect(lambda entry, value: entry < value, tables, values).cast(result_dtype)


@translates("UpperBound")
def upper_bound(tables: Value, values: Value, *, result_dtype: DTypeLike) -> Value:
    """A NaN belongs at the end."""
    return _bisect(lambda entry, value: ~(value < entry), tables, values).cast(result_dtype)


def _bisect(precedes: Callable[[Value, Value], Value], tables: Value, values: Value) -> Value:
    """Each value's place in its row's table. It probes as C++ does, so it agrees on the check's unsorted tables too."""

    def halve(low: Value, high: Value, _iteration: Value, tables: Value, values: Value) -> list[Value]:
        middle = (low + high) / 2
        is_above = precedes(tables.apply("GatherElements", middle, axis=1), values) & (low < high)
        return [is_above.where(middle + 1, low), is_above.where(high, middle)]

    padded = tables.apply("Pad", [0, 0, 0, 1])  # a search that has ended may probe past the end
    bounds = [x.apply("Expand", values.sizes()) for x in (values.constant(0), tables.size(1))]
    iterations = (tables.shape[1] or np.iinfo(np.int32).max).bit_length()
    return scan(halve, bounds, [values.constant(range(iterations))], [padded, values])[0]

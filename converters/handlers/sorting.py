"""Sorting, searching and distinct values."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from onnxcl.converters.handlers.joining import _around
from onnxcl.converters.handlers.reductions import for_sums
from onnxcl.converters.handlers.scans import scan
from onnxcl.converters.handlers.values import Value, translates

_SHORT_TABLE = 64  # entries, which one kernel compares sooner than a binary search is launched


def ascending(x: Value) -> list[Value]:
    """The values in order along the last axis, and their places in `x`. Equal ones keep their order."""
    return x.several(2, "TopK", x.sizes(-1), largest=0)


@translates("TopKV2")
def top_k(x: Value, k: Value, *, result_types: Sequence[DTypeLike]) -> list[Value]:
    """tf2onnx compares everything as float32."""
    values, places = x.several(2, "TopK", k.cast(np.int64).reshape(1))
    return [values, places.cast(result_types[1])]


@translates("NthElement")
def nth_element(x: Value, n: Value, *, reverse: int = 0) -> Value:
    values, _ = x.several(2, "TopK", n.cast(np.int64).reshape(1) + 1, largest=reverse)
    return values.apply("Gather", x.constant(-1), axis=-1)


@translates("Unique", "UniqueWithCounts", "UniqueV2", "UniqueWithCountsV2")
def unique(x: Value, axes: Value | None = None, *, result_types: Sequence[DTypeLike]) -> list[Value]:
    """Always along an axis, since each NaN then stays a value of its own, as in TensorFlow."""
    keys = x.cast(np.int64) if x.dtype.kind in "biu" else for_sums(x)  # the types that onnxruntime has
    if axes is None or axes.shape == [0] or x.rank == 1:
        values, _, groups, counts = keys.several(4, "Unique", axis=0, sorted=0)
    else:
        around = _around(x, axes)
        values, _, groups, counts = around.fold(keys).several(4, "Unique", axis=1, sorted=0)
        values = around.unfold(values)
    return [result.cast(dtype) for result, dtype in zip((values, groups, counts), result_types, strict=False)]


@translates("LowerBound")
def lower_bound(tables: Value, values: Value, *, result_types: Sequence[DTypeLike]) -> Value:
    return _count_before(lambda entry, value: entry < value, tables, values).cast(result_types[0])


@translates("UpperBound")
def upper_bound(tables: Value, values: Value, *, result_types: Sequence[DTypeLike]) -> Value:
    """A NaN belongs at the end."""
    return _count_before(lambda entry, value: ~(value < entry), tables, values).cast(result_types[0])


def _count_before(precedes: Callable[[Value, Value], Value], tables: Value, values: Value) -> Value:
    """How many entries of its row's sorted table precede each value. A binary search settles a bit in each turn."""
    length = tables.shape[1]
    if length is not None and length <= _SHORT_TABLE:
        before = precedes(tables.apply("Unsqueeze", [1]), values.apply("Unsqueeze", [2]))
        return before.cast(np.int32).apply("ReduceSum", [2], keepdims=0)

    def try_bit(count: Value, bit: Value, padded: Value, values: Value, end: Value) -> Value:
        more = (count + bit).apply("Min", end)
        return precedes(padded.apply("GatherElements", more, axis=1), values).where(more, count)

    padded = tables.apply("Pad", [0, 1, 0, 0])  # so that entries count from 1, and no table is empty
    bits = values.constant(2 ** np.arange((length or 2**31 - 1).bit_length())[::-1])
    zeros = values.constant(0).apply("Expand", values.sizes())
    return scan(try_bit, zeros, [bits], [padded, values, tables.sizes(1, 2)])[0]

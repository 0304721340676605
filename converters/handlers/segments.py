"""Reductions over segments. Each is one scatter, whereas tf2onnx pads every segment to the longest."""

from functools import partial

import numpy as np

from onnxcl.converters.handlers.reductions import finite_limits, greatest
from onnxcl.converters.handlers.values import Value, translates


def fold_segments(reduction: str, start: float, data: Value, segments: Value, count: Value) -> Value:
    """`count` rows that begin as `start`. Negative segments go to a spare row before them."""
    rows = count.cast(np.int64).reshape(1) + 1
    starts = data.vector(rows, data.sizes_after(segments)).full(start, data.dtype)
    places = (segments.cast(np.int64) + 1).at_least(0).unsqueeze(-1)
    return starts.apply("ScatterND", places, data, reduction=reduction).part(1, rows)


def segment_sizes(segments: Value, count: Value) -> Value:
    return fold_segments("add", 0, segments.sizes().full(1), segments, count)


def _unsorted(reduction: str, data: Value, segments: Value, count: Value) -> Value:
    lowest, highest = finite_limits(data)
    start = {"add": 0, "mul": 1, "max": lowest, "min": highest}[reduction]
    return fold_segments(reduction, start, data.widened(), segments, count).cast(data.dtype)


def _lenient(reduction: str, data: Value, segments: Value, count: Value) -> Value:
    """On a CPU only XLA runs these operations, and it drops segments beyond the last."""
    segments, count = segments.cast(np.int64), count.cast(np.int64)
    return _unsorted(reduction, data, (segments < count).where(segments, -1), count)


def _sorted(reduction: str, data: Value, segments: Value, count: Value | None = None) -> Value:
    """Here a negative segment is an error, and the mean or the extreme of an empty one is 0."""
    segments, wide = segments.cast(np.int64).reshape(-1), data.widened()
    count = greatest(segments + 1) if count is None else count.cast(np.int64).reshape(1)
    segments = segments.checked_indices(count)
    lowest, highest = (-np.inf, np.inf) if data.is_float else finite_limits(data)
    start = {"mul": 1, "max": lowest, "min": highest}.get(reduction, 0)
    result = fold_segments("add" if reduction in ("mean", "sqrt_n") else reduction, start, wide, segments, count)
    if reduction in ("add", "mul"):
        return result.cast(data.dtype)
    sizes = segment_sizes(segments, count).reshape(count, data.sizes(1).apply("Shape").full(1))
    if reduction in ("max", "min"):
        return (sizes > 0).where(result, 0).cast(data.dtype)
    divisors = sizes.at_least(1).cast(wide.dtype)
    return (result / (divisors.apply("Sqrt") if reduction == "sqrt_n" else divisors)).cast(data.dtype)


def _sparse(reduction: str, table: Value, indices: Value, segments: Value, count: Value | None = None) -> Value:
    return _sorted(reduction, checked_rows(table, indices), segments, count)


def checked_rows(table: Value, indices: Value) -> Value:
    return table.apply("Gather", indices.cast(np.int64).checked_indices(table.size(0)))


for _name, _reduction in {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}.items():
    translates(f"UnsortedSegment{_name}")(partial(_unsorted, _reduction))
    translates(f"Segment{_name}V2")(partial(_lenient, _reduction))
    translates(f"Segment{_name}")(partial(_sorted, _reduction))
translates("SegmentMean")(partial(_sorted, "mean"))
for _name, _reduction in {"Sum": "add", "Mean": "mean", "SqrtN": "sqrt_n"}.items():
    translates(f"SparseSegment{_name}", f"SparseSegment{_name}WithNumSegments")(partial(_sparse, _reduction))

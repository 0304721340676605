"""Ragged tensors, which are flat values and, for each ragged axis, the splits between its rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from onnxcl.converters.handlers.reductions import greatest
from onnxcl.converters.handlers.segments import checked_rows, segment_sizes
from onnxcl.converters.handlers.values import Value, translates


class _Layout(NamedTuple):
    splits: Value
    rows: Value  # of each element
    columns: Value


def _splits(lengths: Value) -> Value:
    return lengths.vector(0, lengths).apply("CumSum", 0)


def _lengths(splits: Value) -> Value:
    splits = splits.cast(np.int64)
    return splits.part(1, splits.sizes()) - splits.part(0, -1)


def _lay_out(lengths: Value) -> _Layout:
    """An element's row is the number of rows that end at or before it."""
    splits, total = _splits(lengths), lengths.apply("ReduceSum")
    rows = segment_sizes(lengths.apply("CumSum", 0), total + 1).apply("CumSum", 0).part(0, -1)
    return _Layout(splits, rows, rows.sizes().count_up() - splits.apply("Gather", rows))


@translates("RaggedRange")
def ragged_range(starts: Value, limits: Value, deltas: Value, *, result_dtype: DTypeLike) -> list[Value]:
    if starts.is_float:
        lengths = ((limits - starts) / deltas).apply("Ceil").cast(np.int64)
    else:
        spans, steps = limits.cast(np.int64) - starts.cast(np.int64), deltas.cast(np.int64)
        lengths = (spans + steps - steps.apply("Sign")) / steps
    lengths = lengths.reshape(-1).at_least(0)
    splits, rows, columns = _lay_out(lengths)
    start, delta = (x.apply("Expand", lengths.sizes()).apply("Gather", rows) for x in (starts, deltas))
    return [splits.cast(result_dtype), start + columns.cast(starts.dtype) * delta]


@translates("RaggedGather")
def ragged_gather(*inputs: Value) -> list[Value]:
    """The further axes of the indices become ragged axes whose rows are all alike."""
    *nested_splits, values, indices = inputs
    results = [
        (indices.sizes(0, axis).product() + 1).count_up() * indices.size(axis) for axis in range(1, indices.rank)
    ]
    places = indices.reshape(-1)
    for splits in nested_splits:
        layout = _lay_out(checked_rows(_lengths(splits), places))
        places = splits.cast(np.int64).apply("Gather", places).apply("Gather", layout.rows) + layout.columns
        results.append(layout.splits)
    return [*(splits.cast(nested_splits[0].dtype) for splits in results), values.apply("Gather", places)]


@translates("RaggedTensorToSparse")
def ragged_to_sparse(*inputs: Value) -> list[Value]:
    *nested_splits, values = inputs
    levels = [_lengths(splits) for splits in nested_splits]
    shape = values.vector(levels[0].sizes(), *map(greatest, levels), values.sizes(1))
    for axis in range(1, values.rank):
        levels.append(values.size(axis).apply("Expand", values.sizes(0, axis).product()))
    indices = shape.entry(0).count_up().unsqueeze(1)
    for lengths in levels:
        _, rows, columns = _lay_out(lengths)
        indices = indices.apply("Gather", rows).apply("Concat", columns.unsqueeze(1), axis=1)
    return [indices, values.reshape(-1), shape]


@translates("RaggedTensorToTensor")
def ragged_to_dense(
    shape: Value, values: Value, default: Value, *partitions: Value, row_partition_types: Sequence[bytes]
) -> Value:
    """Each place of the result looks up its source, axis by axis. Padding has the source -1: an added last row."""
    count, levels = None, []
    for kind, partition in zip(row_partition_types, partitions, strict=True):
        if kind == b"FIRST_DIM_SIZE":
            count = partition.cast(np.int64).reshape(1)
        elif kind == b"ROW_SPLITS":
            levels.append(_lengths(partition))
            count = levels[-1].apply("ReduceSum")
        elif kind == b"VALUE_ROWIDS" and count is not None:
            levels.append(segment_sizes(partition, count))
            count = partition.sizes()
        else:
            raise ValueError(f"its rows are given as {kind.decode()}; use row splits")

    def columns(axis: int, longest: Value) -> Value:
        """A negative size, or a scalar in place of the shape, leaves the choice to the data."""
        asked = shape.cast(np.int64).entry(axis) if shape.rank else shape.vector(-1)
        if (known := asked.known) is not None:
            return (longest if known < 0 else asked).count_up()
        return (asked < 0).where(longest, asked).count_up()

    places = columns(0, levels[0].sizes())
    places = (places < levels[0].sizes()).where(places, -1)
    for axis, lengths in enumerate(levels, 1):
        offsets, rows = columns(axis, greatest(lengths)), places.unsqueeze(-1)
        is_inside = offsets < lengths.vector(lengths, 0).apply("Gather", rows)
        places = is_inside.where(_splits(lengths).apply("Gather", rows) + offsets, -1)
    padding = default.apply("Expand", values.vector(1, values.sizes(1)))
    return values.apply("Concat", padding, axis=0).apply("Gather", places)

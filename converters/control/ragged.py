"""Ragged tensors as TensorFlow encodes them for `tf.map_fn`, which takes them apart into rows and joins the results."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from onnxcl.converters.control import lists
from onnxcl.converters.handlers.values import Value


class Ragged(NamedTuple):
    """One ragged tensor, or a plain one."""

    parts: tuple[Value, ...]  # the lengths of the rows of each ragged axis, and then the values


class RaggedRows(NamedTuple):
    """A list of the rows of one ragged tensor."""

    splits: tuple[Value, ...]
    values: Value

    @property
    def length(self) -> Value:
        return self.splits[0].sizes() - 1


class RaggedList(NamedTuple):
    """A list of ragged tensors, as a list for each of their parts."""

    parts: tuple[lists.Dense | lists.Packed, ...]

    @property
    def length(self) -> Value:
        return self.parts[0].length


def row_lengths(splits: Value) -> Value:
    return splits.part(1, lists.END) - splits.part(0, -1)


def row_splits(lengths: Value, dtype: DTypeLike) -> Value:
    return lengths.vector(0, lengths.cast(np.int64).apply("CumSum", 0)).cast(dtype)


def row(rows: RaggedRows, index: Value) -> Ragged:
    start, end, lengths = index, index + 1, []
    for splits in rows.splits:
        lengths.append(row_lengths(splits.part(start, end + 1)))
        start, end = splits.apply("Gather", start), splits.apply("Gather", end)
    return Ragged((*lengths[1:], rows.values.apply("Slice", start, end)))

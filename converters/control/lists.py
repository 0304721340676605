"""A TensorArray, which TensorFlow's graph calls a list, is held as a few ordinary tensors.

Each list has the simplest of three forms that is right for it. An element that was never written reads as zeros.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from onnxcl.converters.control.subgraphs import Item, copied, static_shape
from onnxcl.converters.handlers.values import Value

END = 2**63 - 1


class Unwritten(NamedTuple):
    """The shape of its elements is still unknown."""

    length: Value  # lengths are int64 vectors of one element


class Dense(NamedTuple):
    """Its elements all have one shape."""

    rows: Value

    @property
    def length(self) -> Value:
        return self.rows.sizes(0, 1)

    @property
    def element_shape(self) -> Any:
        return static_shape(self.rows)[1:]


class Packed(NamedTuple):
    """Its elements may have any shapes."""

    heap: Value  # a zero, and then the values of everything that was written
    table: Value  # for each element its start in the heap, its size, its rank plus 1 and its shape; or else zeros

    @property
    def length(self) -> Value:
        return self.table.sizes(0, 1)

    @property
    def width(self) -> int | None:
        """Of the table. It is known only where all elements have the rank that it leaves room for."""
        return self.table.shape[1] if static_shape(self.table).rank else None

    @property
    def element_shape(self) -> Any:
        return tf.TensorShape(None if self.width is None else [None] * (self.width - _SHAPE))


List = Unwritten | Dense | Packed
_START, _SIZE, _RANK, _SHAPE = range(4)  # the table's columns


def zeros(dtype: DTypeLike, first: Value, *sizes: int | Value) -> Value:
    return first.constant(0, dtype).apply("Expand", first.vector(first, *sizes))


def pack(values: Value, shapes: Value) -> Packed:
    """From the elements' values, end to end, and a matrix of their shapes."""
    sizes = shapes.apply("Pad", [0, 1, 0, 0], 1).apply("ReduceProd", [1])
    starts = sizes.apply("CumSum", 0, exclusive=1) + 1
    ranks = (shapes.sizes(1, 2) + 1).apply("Expand", sizes.sizes())
    heap = values.constant([0], values.dtype).apply("Concat", values, axis=0)
    rank = static_shape(shapes).with_rank(2)[1]
    table = starts.apply("Concat", sizes, ranks, shapes, axis=1)
    return Packed(heap, copied(table, [None, None if rank is None else _SHAPE + rank]))


def like(items: Item, other: Item) -> Item:
    """In a form that `other` can have too, for where two branches or two turns meet."""
    if type(items) is type(other):
        return items
    if not isinstance(items, List) or not isinstance(other, List):
        raise ValueError("its TensorArray of ragged tensors must be written once in each turn of one loop")
    written = other if isinstance(items, Unwritten) else items
    assert not isinstance(written, Unwritten)
    if isinstance(written, Dense) and written.element_shape.is_fully_defined():
        if isinstance(items, Unwritten):
            return Dense(zeros(written.rows.dtype, items.length, *written.element_shape))
        if isinstance(other, Unwritten):
            return items
    return _packed(items, written)


def resized(items: List, length: Value) -> List:
    if isinstance(items, Unwritten):
        return Unwritten(length)
    if isinstance(items, Dense):
        return Dense(_with_length(items.rows, length))
    return Packed(items.heap, copied(_with_length(items.table, length), [None, items.width]))


def put(items: List, indices: Value | None, new: Dense | Packed) -> List:
    """With `new` at `indices`, of which the last wins. Without any, at the front, and the list grows if it must."""
    if indices is None and (length := items.length.known) is not None:
        count = new.length.known
        if length <= (0 if count is None else count):
            return new
    if isinstance(new, Dense):
        if isinstance(items, Unwritten):
            return Dense(_overwritten(zeros(new.rows.dtype, items.length, new.rows.sizes(1)), indices, new.rows))
        if isinstance(items, Dense) and new.element_shape.is_fully_defined():  # noqa: SIM102
            if items.element_shape == new.element_shape:
                return Dense(_overwritten(items.rows, indices, new.rows))
    old, added = _packed(items, new), _packed(new, new)
    table, entries, width = old.table, added.table, old.width if old.width == added.width else None
    if width is None:
        widest = table.sizes(1, 2).apply("Max", entries.sizes(1, 2))
        table, entries = (x.apply("Pad", x.vector(0, 0, 0, widest - x.sizes(1, 2))) for x in (table, entries))
    entries += old.heap.sizes().apply("Pad", table.vector(0, table.sizes(1, 2) - 1))
    table = copied(_overwritten(table, indices, entries), [None, width])
    return Packed(old.heap.apply("Concat", added.heap, axis=0), table)


def extended(items: List, new: Dense | Packed) -> List:
    length, count = items.length, new.length
    if (known := length.known) is not None and not known:
        return new
    return put(resized(items, length + count), length + count.count_up(), new)


def gather(items: Dense | Packed, indices: Value | None, element_shape: Any) -> Value:
    """Those elements, or all, stacked. `element_shape` is what TensorFlow knows."""
    if isinstance(items, Dense):
        rows = items.rows if indices is None else items.rows.apply("Gather", indices)
        if element_shape.is_fully_defined() and not items.element_shape.is_fully_defined():
            return rows.reshape(rows.sizes(0, 1), *element_shape)  # a loop of no turns cannot know its rows' shape
        return rows
    entries = items.table if indices is None else items.table.apply("Gather", indices)
    is_written, count = _column(entries, _RANK) > 0, entries.sizes(0, 1)
    if element_shape.is_fully_defined():
        shape = entries.constant(element_shape.as_list())
    else:
        largest = _largest(entries)
        largest = (largest.part(_RANK, _SHAPE) > 0).where(largest, _largest(items.table))
        misfits = is_written.where(entries - largest, 0).apply("Slice", [_SIZE], [END], [1])
        shape = largest.part(_SHAPE, largest.part(_RANK, _SHAPE) + (_SHAPE - 1)).refusing(misfits.reshape(-1))
    places = is_written.where(_column(entries, _START) + shape.product().count_up(), 0)
    rows = items.heap.apply("Gather", places).reshape(count, shape)
    return copied(rows, tf.TensorShape([None]).concatenate(items.element_shape))


def concatenate(items: Dense | Packed, inner_shape: Any) -> tuple[Value, Value]:
    """All elements, joined along their first axis, and their lengths. `inner_shape` is what is known of the rest."""
    if isinstance(items, Dense):
        rows, count = items.rows, items.length
        return rows.reshape(count * rows.sizes(1, 2), rows.sizes(2)), rows.sizes(1, 2).apply("Expand", count)
    largest, is_written = _largest(items.table), _column(items.table, _RANK) > 0
    table = is_written.where(items.table, largest)
    sizes = _column(table, _SIZE).reshape(-1)
    ends, total = sizes.apply("CumSum", 0), sizes.apply("ReduceSum")
    ones = sizes.constant(1).apply("Expand", sizes.sizes())
    boundaries = zeros(np.int64, total + 1).apply("ScatterElements", ends, ones, reduction="add")
    owners = boundaries.part(0, total).apply("CumSum", 0)
    places = (_column(table, _START).reshape(-1) - (ends - sizes)).apply("Gather", owners) + total.count_up()
    places = is_written.reshape(-1).apply("Gather", owners).where(places, 0)
    lengths = _column(table.apply("Pad", [0, 0, 0, 1]), _SHAPE).reshape(-1)  # an empty table may lack that column
    inner = inner_shape.as_list() if inner_shape.is_fully_defined() else [largest.part(_SHAPE + 1, END)]
    values = items.heap.apply("Gather", places).reshape(lengths.apply("ReduceSum"), *inner)
    return copied(values, items.element_shape), lengths


def _packed(items: List, model: Dense | Packed) -> Packed:
    """An unwritten list takes the type and the rank of the elements of `model`."""
    if isinstance(items, Unwritten):
        length, rank = items.length, model.element_shape.rank
        table = zeros(np.int64, length, _SHAPE + (rank or 0))
        if rank is not None:
            table = copied(table, [None, _SHAPE + rank])
        return Packed(length.constant([0], model[0].dtype), table)
    if isinstance(items, Dense):
        shape = items.rows.sizes(1)
        shapes = shape.apply("Expand", shape.vector(items.length, shape.sizes()))
        return pack(items.rows.reshape(-1), copied(shapes, [None, items.element_shape.rank]))
    return items


def _column(table: Value, number: int) -> Value:
    return table.apply("Slice", [number], [number + 1], [1])


def _largest(table: Value) -> Value:
    """Of each column, even without rows."""
    return table.apply("Pad", [1, 0, 0, 0]).apply("ReduceMax", [0], keepdims=0)


def _with_length(rows: Value, length: Value) -> Value:
    kept = rows.apply("Slice", [0], length)
    return kept.apply("Concat", zeros(rows.dtype, length - kept.sizes(0, 1), rows.sizes(1)), axis=0)


def _overwritten(rows: Value, indices: Value | None, new: Value) -> Value:
    length, count = rows.sizes(0, 1), new.sizes(0, 1)
    if indices is None:
        return new.apply("Concat", rows.apply("Slice", count, [END]), axis=0)
    places, shape = length.count_up(), static_shape(new)
    if shape.rank and shape[0] == 1:  # onnxcl keeps a loop on the device unless it holds a scatter
        is_target = places.equal(places.apply("Gather", indices))  # an index beyond the end is an error
        return is_target.reshape(length, *[1] * (shape.rank - 1)).where(new, rows)
    sources = places.apply("ScatterElements", indices, length + count.count_up(), reduction="max")
    return rows.apply("Concat", new, axis=0).apply("Gather", sources)

"""Operators that select elements by their values, so that the data may decide how many there are."""

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.algorithms import MOST_SORTED, cumulative, scatter, sort, sort_keys
from onnxcl.graph.dims import product, same
from onnxcl.graph.dtypes import BOOL, INT32, INT64
from onnxcl.graph.searches import Compact
from onnxcl.graph.tensor import Tensor, concat, constant, full, iota
from onnxcl.operators.checks import size_in
from onnxcl.operators.registry import operator


@operator("NonZero", since=9)
def non_zero(x: Tensor) -> Tensor:
    places = true_places(x.cast(BOOL).reshape([x.size]))
    if x.rank == 0 or x.size == 0:
        return full((x.rank, places.size), 0, INT64)
    row = places.reshape((1, places.size))
    return concat([(row / product(x.shape[a + 1 :])).map("rem", x.shape[a]) for a in range(x.rank)], 0)


@operator("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1 or condition.dtype != BOOL:
        raise ModelError(f"the condition must be a list of bools, not {condition.dtype} of shape {condition.shape}")
    if axis is None:
        x, axis = x.reshape([x.size]), 0
    return x.gather(axis, true_places(condition))


@operator("TopK")
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> list[Tensor]:
    return top_k(x, constant(k, INT64), axis=axis)


@operator("TopK", since=10)
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Without `sorted` any order will do, the sorted one included."""
    count, length = size_in(k, "K"), x.shape[x.axis(axis)]
    if not 0 <= count <= length:
        raise InputError(f"it cannot take {count} of {length} elements")
    if same(count, 1) and x.dtype.itemsize <= 4 and x.size != 0:
        return _best(x, x.axis(axis), bool(largest))
    return list(sort(x, axis, descending=bool(largest), count=count))


def _best(x: Tensor, axis: int, largest: bool) -> list[Tensor]:
    """One value takes only a reduction, in which a key and its position make a distinct number."""
    line = x.move_axis(axis, -1)
    rows, length = product(line.shape[:-1]), line.shape[-1]
    values = line.reshape((rows, length))
    keys = sort_keys(values, descending=largest).cast(INT64) * MOST_SORTED + iota(length)
    places = keys.min(1, keepdims=True) & (MOST_SORTED - 1)
    results = values.gather(0, iota(rows).reshape((rows, 1)), places), places
    return [part.reshape((*line.shape[:-1], 1)).move_axis(-1, axis) for part in results]


@operator("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    """As in NumPy, NaNs count as one value when there is no axis."""
    flat = axis is None
    x, axis = (x.reshape([x.size]), 0) if axis is None else (x, x.axis(axis))
    length = x.shape[axis]
    if length == 0:
        return [x, *[full([0], 0, INT64)] * 3]
    rows = x.move_axis(axis, 0).reshape((length, x.size // length))
    order = _lexical_order(rows).kept()
    ordered = rows.gather(0, order)
    previous = rows.gather(0, order.gather(0, (iota(length) - 1).maximum(0)))
    differs = ~ordered.equal(previous)
    if flat:
        differs = differs & previous.equal(previous)
    opens = (differs.max(1) | iota(length).equal(0)).kept()
    starts = true_places(opens)
    firsts = order.gather(0, starts)
    counts = concat([starts, constant([length])], 0).slice(0, 1, starts.size) - starts
    groups = cumulative("add", opens.cast(INT64), 0) - 1
    if not sorted:
        firsts, appearance = sort(firsts, 0)
        counts, groups = counts.gather(0, appearance), sort(appearance, 0)[1].gather(0, groups)
    return [x.gather(axis, firsts), firsts, scatter(full([length], 0, INT64), [order], groups), counts]


def true_places(mask: Tensor) -> Tensor:
    """The int64 positions at which a vector is true. Reading their number ends the stage."""
    if mask.size == 0:
        return full([0], 0, INT64)
    (count,) = mask.cast(INT32 if mask.size < 2**31 else INT64).sum().cast(INT64).dims()
    return full([0], 0, INT64) if count == 0 else Tensor.make(Compact(count), mask)


def _lexical_order(rows: Tensor) -> Tensor:
    """The stable order of a matrix's rows. Neighbouring columns merge into their joint rank, until one is left."""
    length, width = rows.shape
    if width == 0:
        return iota(length)
    while rows.shape[1] > 1:
        ordered, order = sort(rows, 0)
        previous = ordered.gather(0, (iota(length) - 1).maximum(0))
        rises = ~ordered.equal(previous) & previous.equal(previous)
        ranks = cumulative("add", rises.cast(INT64), 0).gather(0, sort(order, 0)[1], iota(rows.shape[1]))
        ranks = ranks.pad_to_multiple(1, 2)
        pairs = ranks.shape[1] // 2
        rows = ranks.slice(1, 0, pairs, 2) * length + ranks.slice(1, 1, pairs, 2)
    return sort(rows.reshape([length]), 0)[1]

"""Operators that select elements by their values, so that the data may decide how many there are."""

from onnxcl.errors import InputError, ModelError, UnsupportedError
from onnxcl.graph.algorithms import cumulative, scan, scatter, sort
from onnxcl.graph.dims import Dim, product, proven, same
from onnxcl.graph.dtypes import BOOL, FLOAT32, INT32, INT64, is_float
from onnxcl.graph.searches import Scatter
from onnxcl.graph.tensor import Tensor, concat, constant, full, iota, where
from onnxcl.operators.checks import size_in
from onnxcl.operators.registry import operator

_MOST_PICKS = 128  # each takes a pass over the axis, and a sort takes about log² of its length
_SPARSE = 4  # with fewer elements than this for each pick, sorting is as quick
_MOST_RANKED = 2**30  # elements of an axis, whose position is the low part of a key
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # as bits of a float32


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
    if x.dtype.itemsize <= 4 and x.size != 0 and not proven(_SPARSE * count - length) and 0 < count <= _MOST_PICKS:
        return _picked(x, x.axis(axis), count, bool(largest))
    return [part.slice(axis, 0, count) for part in sort(x, axis, descending=bool(largest))]


def _picked(x: Tensor, axis: int, count: Dim, largest: bool) -> list[Tensor]:
    """TopK without sorting. A value and its position make a distinct key, and each iteration finds the next one."""
    line = x.move_axis(axis, -1)
    rows, length = product(line.shape[:-1]), line.shape[-1]
    if length > _MOST_RANKED:
        raise UnsupportedError("it ranks more than 2³⁰ values")
    values = line.reshape((rows, length))
    keys = _ranks(values) * (_MOST_RANKED if largest else -_MOST_RANKED) + (length - 1 - iota(length))
    if same(count, 1):
        best = keys.max(1, keepdims=True)
    else:
        (best,) = scan(
            lambda _, last: [where(keys < last[0], keys, -(2**62)).max(1, keepdims=True)],
            [full((rows, 1), 2**62, INT64)],
            count,
            keep=[0],
        )
        best = best.reshape((count, rows)).move_axis(0, 1)
    places = length - 1 - (best & (_MOST_RANKED - 1))
    results = values.gather(0, iota(rows).reshape((rows, 1)), places), places
    return [part.reshape((*line.shape[:-1], count)).move_axis(-1, axis) for part in results]


def _ranks(x: Tensor) -> Tensor:
    """int64 values below 2³² in size that compare as `x` does, with NaN above every number."""
    if not is_float(x.dtype):
        return x.cast(INT64)
    bits = x.cast(FLOAT32).bitcast(INT32)
    size = bits & _MAGNITUDE
    return where(size > _INFINITY, _MAGNITUDE, where(bits < 0, -size, size)).cast(INT64)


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
    opens = differs.max(1) | iota(length).equal(0)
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
    count: Dim = 0 if mask.size == 0 else _ones(mask).sum().cast(INT64).dims()[0]
    return full([0], 0, INT64) if count == 0 else leading_places(mask, count)


def leading_places(mask: Tensor, most: Dim) -> Tensor:
    """`most` int64 positions along the last axis: those at which `mask` is true, which must fit, and then any."""
    *rows, length = mask.shape
    row = iota(product(rows)).reshape((*rows, 1))
    # Of the elements with k true ones before them, the last is itself true. Those ranks ascend, so nothing is sorted.
    ranks = cumulative("add", _ones(mask), -1, exclusive=True).cast(INT64) + row * (most + 1)
    positions = iota(length).broadcast_to(mask.shape).reshape((mask.size, 1))
    blank = full((row.size * (most + 1), 1), 0, INT64)
    places = Tensor.make(Scatter(None), blank, ranks.reshape([mask.size]), positions)
    return places.reshape((*rows, most + 1)).slice(-1, 0, most)


def _ones(mask: Tensor) -> Tensor:
    return mask.cast(INT32 if mask.shape[-1] < 2**31 else INT64)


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

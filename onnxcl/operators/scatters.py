"""Operators that write updates into a copy of a tensor."""

from collections.abc import Sequence

from onnxcl.errors import ModelError
from onnxcl.graph.algorithms import scatter
from onnxcl.graph.dims import Dim
from onnxcl.graph.dtypes import BOOL, INT32, INT64, is_float
from onnxcl.graph.primitives import replaced
from onnxcl.graph.tensor import Tensor, concat, constant, full, iota, where
from onnxcl.graph.updates import Update, as_update
from onnxcl.operators.axes import along, element_indices
from onnxcl.operators.checks import in_range, shaped
from onnxcl.operators.registry import operator


@operator("ScatterND", since=11)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if indices.rank == 0 or indices.shape[-1] > x.rank:
        raise ModelError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    *picked, depth = indices.shape
    updates = shaped(updates, (*picked, *x.shape[int(depth) :]), "updates")
    if depth == 0:
        return _reduced(x.reshape((1, *x.shape)), [full(picked, 0, INT64)], updates, reduction).reshape(x.shape)
    return _reduced(x, [indices.slice(-1, number, 1).reshape(picked) for number in range(depth)], updates, reduction)


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return _reduced(x, element_indices(x, indices, axis), shaped(updates, indices.shape, "updates"), reduction)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    """The updates are one run in each sample, so every element can work out its own source."""
    axis = cache.axis(axis)
    if axis == 0 or mode not in ("linear", "circular"):
        raise ModelError(f"it cannot write along axis {axis} in mode {mode!r}")
    batch, capacity = cache.shape[0], cache.shape[axis]
    if update.rank != cache.rank or replaced(update.shape, axis, capacity) != cache.shape:
        raise ModelError(f"an update of shape {update.shape} does not fit a cache of shape {cache.shape}")
    length = update.shape[axis]
    if length > capacity:
        raise ModelError(f"{length} positions do not fit a cache of {capacity}")
    if update.size == 0:
        return cache
    starts = shaped(starts, (batch,), "write_indices") if starts else constant([0], INT64)
    starts = in_range(starts, capacity - length + 1) if mode == "linear" else starts.map("rem", capacity)
    return write_runs(cache, update, starts, axis, capacity, is_circular=mode == "circular")


def write_runs(
    old: Tensor, new: Tensor, starts: Tensor, axis: int, length: Dim, *, is_circular: bool = False
) -> Tensor:
    """`old`, grown to `length` with zeros, with each sample of `new` from its start on. The runs must fit."""
    batch, count = new.shape[0], new.shape[axis]
    source = iota(length, starts.dtype) - along(starts, 0, 2)
    positions = iota(count, starts.dtype) + along(starts, 0, 2)
    if is_circular:
        source, positions = (source + length).map("rem", length), (positions + length).map("rem", length)

    def spread(x: Tensor) -> Tensor:
        return x.reshape(replaced((x.shape[0], *[1] * (new.rank - 1)), axis, x.shape[1]))

    fresh = new.move_axis(axis, 1).gather(0, along(iota(batch), 0, 2), source.clip(0, count - 1))
    grown = concat([old, full(replaced(new.shape, axis, length - old.shape[axis]), 0, old.dtype)], axis)
    result = where(spread((source >= 0) & (source < count)), fresh.move_axis(1, axis), grown)
    return as_update(result, Update(old, new, spread(positions), axis))


def _reduced(x: Tensor, places: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "add", "mul", "max", "min", "mean") or (reduction, x.dtype) == ("mean", BOOL):
        raise ModelError(f"there is no reduction {reduction!r} of {x.dtype} values")
    if reduction == "none" or updates.size == 0:
        return scatter(x, places, updates)
    if reduction == "mean":
        return _mean(x, places, updates).cast(x.dtype)
    function = {"add": "max", "mul": "min"}.get(reduction, reduction) if x.dtype == BOOL else reduction
    return scatter(x.widen(), places, updates.widen(), function).cast(x.dtype)


def _mean(x: Tensor, places: Sequence[Tensor], updates: Tensor) -> Tensor:
    rest = x.rank - len(places)
    ones = full(updates.shape[: updates.rank - rest], 1, INT32)
    counts = scatter(full(x.shape[: len(places)], 1, INT32), places, ones, "add")
    counts = counts.reshape((*counts.shape, *[1] * rest))
    if is_float(x.dtype):
        return scatter(x.widen(), places, updates.widen(), "add") / counts.cast(x.widen().dtype)
    # The sum of the integers may overflow. The sums of their quotients and of their remainders cannot.
    wide = x.dtype if x.dtype.itemsize == 8 else INT64
    x, updates, counts = x.cast(wide), updates.cast(wide), counts.cast(wide)
    wholes, remainders = (
        scatter(x.map(part, counts), places, updates.map(part, counts.gather(0, *places)), "add")
        for part in ("div", "rem")
    )
    return wholes + remainders / counts - (remainders.map("rem", counts) < 0).cast(wide)

"""Operators that pick elements by position: slices, padding and gathers."""

from collections.abc import Sequence

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dims import Dim, ceil_div, same
from onnxcl.graph.dtypes import BOOL, is_integer
from onnxcl.graph.primitives import Constant, replaced
from onnxcl.graph.tensor import Tensor, constant, full, iota, where
from onnxcl.operators.axes import along, distinct_axes, element_indices
from onnxcl.operators.registry import operator


@operator("Slice")
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return _slice(x, starts, ends, axes, None)


@operator("Slice", since=10)
def slice_by_inputs(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    return _slice(x, starts.dims(), ends.dims(), axes.ints() if axes else None, steps.ints() if steps else None)


@operator("Pad")
def pad_by_attributes(x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Tensor:
    return _pad(x, pads, None, mode, constant(value, x.dtype))


@operator("Pad", since=11)
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    fill = value.reshape([]) if value and value.size != 0 else constant(0, x.dtype)
    return _pad(x, pads.dims(), axes.ints() if axes else None, mode, fill)


@operator("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen, sizes = distinct_axes(x, axes), shape.dims()
    if len(sizes) != len(chosen):
        raise ModelError(f"it has {len(sizes)} sizes for {len(chosen)} axes")
    for axis, size in zip(chosen, sizes, strict=True):
        extra = size - x.shape[axis]
        x = x.pad(axis, extra // 2, extra - extra // 2) if extra > 0 else x.slice(axis, -extra // 2, size)
    return x


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    if not (isinstance(indices.op, Constant) and same(indices.size, 1) and is_integer(indices.dtype)):
        return x.gather(axis, indices)
    (index,), length = indices.dims(), x.shape[axis]
    if not -length <= index < length:
        raise InputError(f"an index is out of range: {index} on axis {axis} of shape {x.shape}")
    return x.slice(axis, index + length if index < 0 else index, 1).reshape(replaced(x.shape, axis, *indices.shape))


@operator("GatherElements", since=11)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(0, *element_indices(x, indices, axis))


@operator("GatherND", since=11)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if (
        not 0 <= batch_dims < min(x.rank, indices.rank)
        or not 0 <= indices.shape[-1] <= x.rank - batch_dims
        or x.shape[:batch_dims] != indices.shape[:batch_dims]
    ):
        raise ModelError(f"indices of shape {indices.shape} do not fit shape {x.shape} with {batch_dims} batch axes")
    *picked, depth = indices.shape
    if depth == 0:
        spread = x.reshape([*x.shape[:batch_dims], *[1] * (len(picked) - batch_dims), *x.shape[batch_dims:]])
        return spread.broadcast_to([*picked, *x.shape[batch_dims:]])
    batches = [along(iota(picked[axis]), axis, len(picked)) for axis in range(batch_dims)]
    return x.gather(0, *batches, *(indices.slice(-1, number, 1).reshape(picked) for number in range(depth)))


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise ModelError("the batch axis and the time axis must be the first two")
    if lengths.shape != (x.shape[batch_axis],):
        raise ModelError(f"lengths of shape {lengths.shape} do not fit a batch of {x.shape[batch_axis]}")
    steps = x.shape[time_axis]
    batch, time = along(iota(x.shape[batch_axis]), batch_axis, 2), along(iota(steps), time_axis, 2)
    # A length that is too great gives an index out of range. Let a negative one be reported in the same way.
    length = along(where(lengths < 0, steps + 1, lengths), batch_axis, 2)
    source = where(time < length, length - 1 - time, time)
    return x.gather(0, *((source, batch) if time_axis == 0 else (batch, source)))


def _slice(
    x: Tensor, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int] | None, steps: Sequence[int] | None
) -> Tensor:
    axes = distinct_axes(x, range(len(starts)) if axes is None else axes)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("starts, ends, axes and steps differ in length")
    if 0 in steps:
        raise ModelError("a step is 0")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        start, end = (bound + length if bound < 0 else bound for bound in (start, end))
        if step > 0:
            start, end = min(max(start, 0), length), min(max(end, 0), length)
        else:
            start, end = min(max(start, 0), length - 1), min(max(end, -1), length - 1)
        size = max(ceil_div(end - start if step > 0 else start - end, abs(step)), 0)
        # A step can be as great as an int64, and must then stay out of a kernel's index arithmetic.
        x = x.slice(axis, start, size, 1 if abs(step) >= 2**31 - 1 and size <= 1 else step)
    return x


def _pad(x: Tensor, pads: Sequence[Dim], axes: Sequence[int] | None, mode: str, fill: Tensor) -> Tensor:
    chosen = distinct_axes(x, axes)
    if len(pads) != 2 * len(chosen):
        raise ModelError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(pads)}")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ModelError(f"there is no mode {mode!r}")
    for axis, before, after in zip(chosen, pads[: len(chosen)], pads[len(chosen) :], strict=True):
        if same((before, after), (0, 0)):
            continue
        if mode != "constant":
            x = _pad_with_own_elements(x, axis, before, after, mode)
        elif fill.value is not None:
            x = x.pad(axis, before, after, fill.value.item())
        else:
            inside = full([x.shape[axis]], True, BOOL).pad(0, before, after, False)
            x = where(along(inside, axis, x.rank), x.pad(axis, before, after), fill)
    return x


def _pad_with_own_elements(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    # Negative pads crop first, so what they remove is never mirrored or wrapped back in.
    x = x.pad(axis, min(before, 0), min(after, 0))
    before, after, length = max(before, 0), max(after, 0), x.shape[axis]
    if same((before, after), (0, 0)):
        return x
    if length == 0:
        raise ModelError(f"axis {axis} has no elements to pad with in mode {mode!r}")
    position = iota(before + length + after) - before
    if mode == "edge" or length == 1:
        return x.gather(axis, position.clip(0, length - 1))
    if mode == "wrap":
        return x.gather(axis, (position + before * length).map("rem", length))
    period = 2 * (length - 1)
    phase = abs(position) if max(before, after) < length else abs(position).map("rem", period)
    return x.gather(axis, phase.minimum(period - phase))

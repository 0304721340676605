"""Slices: reading them, and writing to them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxcl.converters.handlers.values import Value, concatenate, translates

# ONNX clamps a bound to its axis, so these stand for the ends of any.
_AFTER_LAST, _BEFORE_FIRST = 2**63 - 1, -(2**63)

_Bound = int | Value  # one that arrives at run time is an int64 vector of one number


class _Span(NamedTuple):
    axis: _Bound
    start: _Bound
    end: _Bound
    step: _Bound = 1


class Masks(NamedTuple):
    """Bit n of a mask speaks of the nth entry between the brackets."""

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0


@translates("Slice")
def slice_by_size(x: Value, begin: Value, size: Value) -> Value:
    if begin.has_rank and begin.shape == [0]:
        return x
    begin, size = begin.cast(np.int64), size.cast(np.int64)
    starts, sizes = begin.known, size.known
    if starts is not None and sizes is not None:
        return x.apply("Slice", begin, x.constant(np.where(sizes < 0, _AFTER_LAST, starts + sizes)))
    if sizes is not None and (sizes >= 0).all():
        return x.apply("Slice", begin, begin + size)
    return x.apply("Slice", begin, size.equal(-1).where(x.constant(_AFTER_LAST), begin + size))


@translates("StridedSlice")
def strided_slice(x: Value, begin: Value, end: Value, strides: Value, *, masks: Masks) -> Value:
    entries = range(_count(begin, end, strides))
    begin, end, strides = (bounds.cast(np.int64) for bounds in (begin, end, strides))
    ellipsis = next((n for n in entries if has_bit(masks.ellipsis_mask, n)), len(entries))
    added = [n for n in entries if has_bit(masks.new_axis_mask, n) and n != ellipsis]
    shrunk = [n for n in entries if has_bit(masks.shrink_axis_mask, n) and n not in (*added, ellipsis)]
    axes = _axes([n for n in entries if n not in added], ellipsis, x.graph.get_rank(x.name))

    spans = []
    for n, axis in axes.items():
        start, step = _entry(begin, n), _entry(strides, n)
        if n in shrunk and isinstance(start, int):
            spans.append(_Span(axis, start, _AFTER_LAST if start == -1 else start + 1))
        elif n in shrunk:  # a Gather needs no size that depends on the index, so the host need not read it
            x = x.apply("Gather", start, axis=axis)
        elif not (has_bit(masks.begin_mask, n) and has_bit(masks.end_mask, n) and step == 1):
            stop = None if has_bit(masks.end_mask, n) else _entry(end, n)
            spans.append(_span(x, axis, None if has_bit(masks.begin_mask, n) else start, stop, step))
    x = _sliced(x, spans)
    if shrunk:
        x = x.apply("Squeeze", [axes[n] for n in shrunk])
    if added:
        places = _axes([n for n in entries if n not in shrunk], ellipsis, None)
        x = x.unsqueeze(*(places[n] for n in added))
    return x


def _count(*bounds: Value) -> int:
    for vector in bounds:
        if vector.has_rank and vector.rank > 0 and (count := vector.shape[0]) is not None:
            return count
    raise ValueError("the number of its bounds must be fixed")


def has_bit(mask: int, bit: int) -> bool:
    return bool(mask & (1 << bit))


def _axes(entries: Sequence[int], ellipsis: int, rank: int | None) -> dict[int, int]:
    """The axis of each entry. Those after the ellipsis count from the end, which needs no rank."""
    after = (rank or 0) - len(entries)
    return {n: place if n < ellipsis else place + after for place, n in enumerate(entries) if n != ellipsis}


def _entry(vector: Value, place: int) -> _Bound:
    if (known := vector.known) is not None:
        return int(known.reshape(-1)[place])
    return vector if vector.has_rank and vector.shape == [1] else vector.entry(place)


def _span(x: Value, axis: int, start: _Bound | None, end: _Bound | None, step: _Bound) -> _Span:
    backward = step < 0
    end = _choose(backward, _BEFORE_FIRST, _AFTER_LAST) if end is None else end
    if start is None:
        return _Span(axis, _choose(backward, -1, 0), end, step)
    if backward is not False and not (isinstance(start, int) and start >= -1):
        # Going backward from before the first element, TensorFlow takes nothing, and ONNX takes that element.
        end = _choose(backward, _choose(_entry(x.size(axis) + start, 0) < 0, 0, end), end)
    return _Span(axis, start, end, step)


def _choose(condition: bool | Value, yes: _Bound, no: _Bound) -> _Bound:
    if isinstance(condition, bool):
        return yes if condition else no
    return condition.where(_joined(condition, [yes]), no)


def _joined(x: Value, bounds: Sequence[_Bound]) -> Value:
    return bounds[0] if len(bounds) == 1 and isinstance(bounds[0], Value) else x.vector(*bounds)


def _sliced(x: Value, spans: Sequence[_Span]) -> Value:
    if not spans:
        return x
    axes, starts, ends, steps = (_joined(x, column) for column in zip(*spans, strict=True))
    return x.apply("Slice", starts, ends, axes, steps)


@translates("TensorStridedSliceUpdate")
def update_slice(x: Value, begin: Value, end: Value, strides: Value, update: Value, *, masks: Masks) -> Value:
    """The same slice of the elements' numbers says where the update goes."""
    numbers = x.apply("Size").count_up().reshape(x.sizes())
    places = strided_slice(numbers, begin, end, strides, masks=masks)
    update = update.apply("Expand", places.apply("Shape"))
    return x.reshape(-1).apply("ScatterND", places.reshape(-1, 1), update.reshape(-1)).reshape(x.sizes())


@translates("StridedSliceGrad")
def slice_gradient(shape: Value, begin: Value, end: Value, strides: Value, gradient: Value, *, masks: Masks) -> Value:
    return update_slice(shape.full(0, gradient.dtype), begin, end, strides, gradient, masks=masks)


@translates("XlaDynamicUpdateSlice")
def update_block(x: Value, block: Value, start: Value) -> Value:
    """Keras's `slice_update`. A block that would stick out is moved back inside."""
    room = x.sizes() - block.sizes()
    before = start.cast(np.int64).at_least(0).at_most(room)
    pads = x.vector(before, room - before)
    inside = block.sizes().full(True, bool).apply("Pad", pads)
    return inside.where(block.apply("Pad", pads), x)


@translates("ReverseV2")
def reverse(x: Value, axes: Value) -> Value:
    axes = axes.cast(np.int64)
    return _sliced(x, [_Span(_entry(axes, n), -1, _BEFORE_FIRST, -1) for n in range(_count(axes))])


@translates("Reverse")
def reverse_by_flags(x: Value, flags: Value) -> Value:
    return reverse(x, x.constant(np.flatnonzero(flags.required("choice of axes"))))


@translates("Roll")
def roll(x: Value, shifts: Value, axes: Value) -> Value:
    shifts = shifts.cast(np.int64).reshape(-1)
    for n, axis in enumerate(axes.required("axis").reshape(-1).tolist()):
        length, back = x.size(axis).at_least(1), 0 - shifts.entry(n)
        steps, size = back.known, length.known
        cut = back.apply("Mod", length) if steps is None or size is None else (steps % size).item()
        x = concatenate([_sliced(x, [_Span(axis, cut, _AFTER_LAST)]), _sliced(x, [_Span(axis, 0, cut)])], axis)
    return x

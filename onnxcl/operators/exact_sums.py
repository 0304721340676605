"""Products of small integers, through the tuned float32 kernels and yet exact.

float32 holds every integer up to 2²⁴, so a sum of whole products is exact, in any order, while their magnitudes add up
to no more than that. A longer sum is cut into parts, which are added as int32. The factors have at most 8 bits, so
matrix units, which keep 11, take them unchanged.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxcl.graph.dims import Dim, ceil_div, product
from onnxcl.graph.dtypes import FLOAT32, INT32, Data, extremes
from onnxcl.graph.primitives import broadcast_shapes, replaced
from onnxcl.graph.tensor import Tensor

_EXACT = 2**24
_LONGEST = 16384  # terms: the compiler cuts a longer sum itself, and may keep its pieces in less precision
_VECTOR = 16  # parts are a whole number of vectors long where they can be


class Factor(NamedTuple):
    """Whole numbers in float32, and a bound on their magnitudes."""

    values: Tensor
    bound: int


def centred(x: Tensor, zero: Tensor | None) -> Factor:
    """8-bit integers less their zero point."""
    least, greatest = extremes(x.dtype)
    if zero is None:
        return Factor(x.cast(FLOAT32), int(max(-least, greatest)))
    known = zero.value is not None and zero.value.size > 0
    low, high = (int(zero.numpy().min()), int(zero.numpy().max())) if known else extremes(zero.dtype)
    return Factor(x.cast(FLOAT32) - zero.cast(FLOAT32), int(max(high - least, greatest - low)))


def exact_matmul(left: Factor, right: Factor) -> Tensor:
    """The int32 product of two matrices, or stacks of them."""
    a, b = left.values, right.values
    weights = None if b.value is None else np.abs(b.value).swapaxes(-1, -2)
    length = _part_length(b.shape[-2], 1, left.bound, right.bound, weights)
    if length is None or a.shape[-1] != b.shape[-2]:
        return (a @ b).cast(INT32)
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if b.rank == 2:  # the parts make a stack of `b`, which would be copied for each matrix of `a`
        a = a.reshape((product(a.shape[:-1]), a.shape[-1]))
    parts = _cut(a, a.rank - 1, length).move_axis(-2, -3) @ _cut(b, b.rank - 2, length)
    return parts.cast(INT32).sum(-3).reshape(shape)


def exact_convolution(
    image: Factor, filters: Factor, groups: int, convolve: Callable[[Tensor, Tensor, int], Tensor]
) -> Tensor:
    """The int32 result of `convolve(x, w, groups)`, in ONNX's layout. Each part of the channels becomes a group."""
    x, w = image.values, filters.values
    features, channels, *kernel = w.shape
    weights = None if w.value is None else np.abs(w.value).sum(tuple(range(2, w.rank)), np.float64)
    length = _part_length(channels, int(product(kernel)), image.bound, filters.bound, weights)
    if length is None or groups < 1 or features % groups or x.rank != w.rank or x.shape[1] != groups * channels:
        return convolve(x, w, groups).cast(INT32)  # which also reports shapes that do not fit
    if length == 0:
        return convolve(x.cast(INT32), w.cast(INT32), groups)
    (batch, _, *space), parts = x.shape, int(ceil_div(channels, length))
    x = _cut(x.reshape((batch, groups, channels, *space)), 2, length).reshape((batch, groups * parts * length, *space))
    w = _cut(w.reshape((groups, features // groups, channels, *kernel)), 2, length).move_axis(2, 1)
    y = convolve(x, w.reshape((parts * features, length, *kernel)), groups * parts).cast(INT32).move_axis(1, -1)
    places = y.shape[:-1]
    return y.reshape((*places, groups, parts, features // groups)).sum(-2).reshape((*places, features)).move_axis(-1, 1)


def _part_length(length: Dim, taps: int, left: int, right: int, weights: Data | None) -> int | None:
    """How many places of an axis, each of `taps` products, can be summed at once. None stands for all of them.

    `left` and `right` bound the factors. `weights`, if known, has the magnitude of the right side at each place, last.
    """
    longest = _LONGEST // max(taps, 1)
    safe = min(_EXACT // max(taps * left * right, 1), longest)
    if length <= safe:
        return None
    parts = 1
    # Trained weights are mostly far below their bound, so that even a long sum seldom needs cutting.
    while weights is not None and weights.size and parts <= length:
        size = _whole_vectors(int(ceil_div(length, parts)))
        if size <= safe:
            return size
        worst = int(np.add.reduceat(weights, range(0, int(length), size), -1, np.float64).max()) * left
        if worst <= _EXACT and size <= longest:
            return None if parts == 1 else size
        parts = max(parts + 1, parts * worst // _EXACT)
    return safe if safe < _VECTOR else safe // _VECTOR * _VECTOR


def _whole_vectors(length: int) -> int:
    return math.ceil(length / _VECTOR) * _VECTOR if length > _VECTOR else length


def _cut(x: Tensor, axis: int, length: int) -> Tensor:
    """`x` with an axis split into parts, and places in a part. Zeros fill up the last part."""
    x = x.pad_to_multiple(axis, length)
    return x.reshape(replaced(x.shape, axis, x.shape[axis] // length, length))

"""The discrete Fourier transform along a last axis, as matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from onnxcl.graph.dims import Dim, product
from onnxcl.graph.dtypes import DType
from onnxcl.graph.tensor import Tensor, constant, full, iota, where
from onnxcl.operators.axes import along

_DIRECT = 512  # the longest transform that is a single product


class Complex(NamedTuple):
    real: Tensor
    imaginary: Tensor | None  # None stands for zeros

    def parts(self) -> tuple[Tensor, Tensor]:
        return self.real, self.imaginary or full(self.real.shape, 0, self.real.dtype)

    def each(self, function: Callable[[Tensor], Tensor]) -> Complex:
        return Complex(function(self.real), function(self.imaginary) if self.imaginary else None)

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary if self.imaginary else None)

    def times(self, other: Complex, multiply: Callable[[Tensor, Tensor], Tensor] = Tensor.__mul__) -> Complex:
        (a, b), (c, d) = self, other.parts()
        if b is None:
            return Complex(multiply(a, c), multiply(a, d))
        return Complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def root_of_unity(power: Tensor, order: Dim, dtype: DType) -> Complex:
    """exp(-2πi · power / order). Whole quarter turns come off in integers, so the axes are hit exactly."""
    scaled = 4 * power.map("rem", order)
    quarters = (scaled + order // 2) / order
    angle = (scaled - quarters * order).cast(dtype) / constant(order, dtype) * (math.pi / 2)
    cos, sin = angle.map("cos"), angle.map("sin")
    odd, opposite = (quarters & 1) > 0, (quarters & 2) > 0
    cos, sin = where(odd, -sin, cos), where(odd, cos, sin)
    return Complex(where(opposite, -cos, cos), where(opposite, sin, -sin))


def transform(x: Complex, bins: Dim) -> Complex:
    """The first `bins` frequencies."""
    *rows, length = x.real.shape
    if length <= _DIRECT:
        matrix = root_of_unity(along(iota(length), 0, 2) * iota(bins), length, x.real.dtype)
        flat = x.each(lambda part: part.reshape((product(rows), length)))
        return flat.times(matrix, Tensor.__matmul__).each(lambda part: part.reshape((*rows, bins)))
    factor = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0) if isinstance(length, int) else 1
    whole = _in_two_steps(x, factor) if factor > 1 else _as_convolution(x)
    return whole.each(lambda part: part.slice(-1, 0, bins))


def _in_two_steps(x: Complex, factor: int) -> Complex:
    """Cooley and Tukey: fold the signal into a matrix, and transform its columns and then its rows."""
    *rows, length = x.real.shape
    rest = length // factor
    columns = transform(x.each(lambda part: part.reshape((*rows, factor, rest)).move_axis(-1, -2)), factor)
    twiddled = columns.times(root_of_unity(along(iota(rest), 0, 2) * iota(factor), length, x.real.dtype))
    result = transform(twiddled.each(lambda part: part.move_axis(-1, -2)), rest)
    return result.each(lambda part: part.move_axis(-1, -2).reshape(x.real.shape))


def _as_convolution(x: Complex) -> Complex:
    """Bluestein: a prime or symbolic length becomes a circular convolution whose size is a power of two."""
    length, dtype, size = x.real.shape[-1], x.real.dtype, 2 * _DIRECT
    while size < 2 * length - 1:
        size *= 2
    chirp = root_of_unity(iota(length) * iota(length), 2 * length, dtype)
    distance = iota(size).minimum(size - iota(size))
    kernel = transform(root_of_unity(distance * distance, 2 * length, dtype).conjugate(), size)
    spectrum = transform(x.times(chirp).each(lambda part: part.pad(-1, 0, size - length)), size)
    convolved = transform(spectrum.times(kernel).conjugate(), size).conjugate()
    return convolved.each(lambda part: part.slice(-1, 0, length) / size).times(chirp)

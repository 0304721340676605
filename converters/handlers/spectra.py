"""Fourier transforms over the last one, two or three axes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcl.converters.handlers.complex_numbers import Complex, translates_complex
from onnxcl.converters.handlers.values import Value


def complex_transform(inverse: int, count: int, z: Complex) -> Complex:
    for axis in range(z.real.rank - count, z.real.rank):
        z = _along(axis, z, inverse)
    return z


def real_transform(count: int, x: Value, lengths: Value) -> Complex:
    lengths = lengths.cast(np.int64)
    x = _fitted(x, count, lengths)
    length = lengths.entry(count - 1)
    z = _dft(x.unsqueeze(-1), x.rank, length / 2 + 1, onesided=1)
    # The first bin and the middle one are real. Rounding would decide whether their angle is π or -π.
    bins = (length / 2 + 1).count_up()
    z = replace(z, imag=_ranked(((bins > 0) & (bins * 2 < length)).where(z.imag, 0), x.rank))
    for axis in range(x.rank - count, x.rank - 1):
        z = _along(axis, z, inverse=0)
    return z


def inverse_real_transform(count: int, z: Complex, lengths: Value) -> Value:
    """The upper half of the last axis is the lower one, mirrored and conjugated."""
    rank, lengths = z.real.rank, lengths.cast(np.int64)
    length = lengths.entry(count - 1)
    z = z.each(lambda part: _fitted(part, count, part.vector(lengths.part(0, count - 1), length / 2 + 1)))
    for axis in range(rank - count, rank - 1):
        z = _along(axis, z, inverse=1)
    bins = length.count_up()
    whole = z.each(lambda part: _ranked(part.apply("Gather", bins.apply("Min", length - bins), axis=-1), rank))
    whole = Complex(whole.real, _ranked((bins > length / 2).where(-whole.imag, whole.imag), rank))
    return _along(rank - 1, whole, inverse=1).real


def _fitted(x: Value, count: int, lengths: Value) -> Value:
    """`x`, cut or padded to these sizes on its last axes."""
    pads = x.vector(*[0] * (2 * x.rank - count), lengths - x.sizes(x.rank - count))
    return x if (known := pads.known) is not None and not known.any() else _ranked(x.apply("Pad", pads), x.rank)


def _along(axis: int, z: Complex, inverse: int) -> Complex:
    rank = z.real.rank
    if z.real.shape[axis] == 1:
        return z
    order = [*range(rank)]
    order[axis], order[-1] = order[-1], order[axis]
    real, imag = (part.transpose(*order).unsqueeze(-1) for part in (z.real, z.imag))
    result = _dft(real.apply("Concat", imag, axis=-1), rank, z.real.size(axis), inverse=inverse)
    stacked = None if result.stacked is None else result.stacked.transpose(0, *(axis + 1 for axis in order))
    return replace(result.each(lambda part: part.transpose(*order)), stacked=stacked)


def _dft(signal: Value, rank: int, bins: Value, **attributes: int) -> Complex:
    """The transform over the last of `rank` axes. A further axis holds the real and imaginary parts."""
    rows = signal.sizes(0, rank - 1)
    spectrum = signal.reshape(rows.product(), signal.sizes(rank - 1)).apply("DFT", axis=1, **attributes)
    real, imag = (spectrum.pick(part, axis=2).reshape(rows, bins) for part in range(2))
    stacked = spectrum.transpose(2, 0, 1).reshape(2, rows, bins)
    return Complex(_ranked(real, rank), _ranked(imag, rank), _ranked(stacked, rank + 1))


def _ranked(x: Value, rank: int) -> Value:
    """ONNX's inference loses even the rank where sizes are computed."""
    if not x.has_rank:
        x.graph.set_shape(x.name, [-1] * rank)
    return x


def _of_any_rank(transform: Callable[..., Any], count: int, signal: Complex | Value, *lengths: Value) -> Any:
    """Where the rank is unknown, the axes that are not transformed become one."""
    first = signal.real if isinstance(signal, Complex) else signal
    if first.has_rank:
        return transform(count, signal, *lengths)
    rows = first.sizes(0, -count)
    flat = _each(signal, lambda x: _ranked(x.reshape(rows.product(), x.sizes(-count)), count + 1))
    return _each(transform(count, flat, *lengths), lambda x: x.reshape(rows, x.sizes(1)))


def _each(x: Complex | Value, function: Callable[[Value], Value]) -> Complex | Value:
    return x.each(function) if isinstance(x, Complex) else function(x)


_TRANSFORMS: dict[str, Callable[..., Any]] = {
    "FFT": partial(complex_transform, 0),
    "IFFT": partial(complex_transform, 1),
    "RFFT": real_transform,
    "IRFFT": inverse_real_transform,
}
for _name, _transform in _TRANSFORMS.items():
    for _count, _suffix in enumerate(("", "2D", "3D"), 1):
        translates_complex(_name + _suffix)(partial(_of_any_rank, _transform, _count))

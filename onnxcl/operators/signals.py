"""Spectra, and the windows and filter banks that go with them."""

import numpy as np
from onnx import TensorProto

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, INT64
from onnxcl.graph.tensor import Tensor, concat, constant, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.checks import dtype_of, shaped, size_in
from onnxcl.operators.fourier import Complex, root_of_unity, transform
from onnxcl.operators.registry import operator


@operator("DFT", since=17)
def dft_by_attribute(
    x: Tensor, length: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, constant(axis, INT64), inverse=inverse, onesided=onesided)


@operator("DFT", since=20)
def dft(
    x: Tensor, length: Tensor | None = None, axis: Tensor | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    chosen = x.axis(int(size_in(axis, "axis")) if axis else -2)
    if chosen == x.rank - 1:
        raise ModelError("the last axis holds real and imaginary parts, and cannot be transformed")
    signal, given = _complex(x.move_axis(chosen, -2)), x.shape[chosen]
    default = 2 * (given - 1) if inverse and onesided else given
    size = size_in(length, "dft_length") if length else default
    if size < 1:
        raise InputError(f"a transform cannot have length {size}")
    bins = size // 2 + 1 if onesided else size
    signal = signal.each(lambda part: part.pad(-1, 0, (bins if inverse else size) - given))
    if not inverse:
        parts = transform(signal, bins).parts()
    elif onesided:
        # The missing half mirrors this one, which therefore counts twice, but for the bins that mirror themselves.
        weight = 1 + (2 * iota(bins)).map("rem", size).cast(bool).cast(signal.real.dtype)
        whole = signal.each(lambda part: (part * weight).pad(-1, 0, size - bins))
        return _stacked(transform(whole.conjugate(), size).real / size).move_axis(-2, chosen).cast(x.dtype)
    else:
        parts = transform(signal.conjugate(), size).conjugate().each(lambda part: part / size).parts()
    return _stacked(*parts).move_axis(-2, chosen).cast(x.dtype)


@operator("STFT", since=17)
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    x = x.reshape((*x.shape, 1)) if x.rank == 2 else x  # PyTorch exports real signals without the last axis
    if x.rank != 3:
        raise ModelError(f"shape {x.shape} is not a batch of signals")
    default = window.size if window else x.shape[1]
    size = size_in(length, "frame_length") if length else default
    stride = int(size_in(step, "frame_step"))
    if size < 1 or stride < 1:
        raise InputError(f"frames cannot have length {size} and step {stride}")
    frames = _complex(x).each(lambda part: part.window(1, size, stride))
    if window:
        weights = shaped(window, (size,), "the window").widen()
        frames = frames.each(lambda part: part * weights)
    return _stacked(*transform(frames, size // 2 + 1 if onesided else size).parts()).cast(x.dtype)


@operator("HannWindow", since=17)
def hann_window(size: Tensor, *, output_datatype: int = TensorProto.FLOAT, periodic: int = 1) -> Tensor:
    return _cosine_window(size, [0.5, -0.5], output_datatype, periodic)


@operator("HammingWindow", since=17)
def exact_hamming_window(size: Tensor, *, output_datatype: int = TensorProto.FLOAT, periodic: int = 1) -> Tensor:
    return _cosine_window(size, [25 / 46, -21 / 46], output_datatype, periodic)


@operator("HammingWindow", since=29)
def hamming_window(
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = TensorProto.FLOAT,
    periodic: int = 1,
) -> Tensor:
    return _cosine_window(size, [alpha, -beta], output_datatype, periodic)


@operator("BlackmanWindow", since=17)
def blackman_window(size: Tensor, *, output_datatype: int = TensorProto.FLOAT, periodic: int = 1) -> Tensor:
    return _cosine_window(size, [0.42, -0.5, 0.08], output_datatype, periodic)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: Tensor, length: Tensor, rate: Tensor, low: Tensor, high: Tensor, *, output_datatype: int = TensorProto.FLOAT
) -> Tensor:
    """The triangles' corners are whole bins. Like sizes they are worked out here, where doubles round them rightly."""
    count, size, hertz = (int(size_in(x, "a count")) for x in (bands, length, rate))
    if count < 0 or size < 0 or hertz < 1 or low.size != 1 or high.size != 1:
        raise InputError(f"there is no bank of {count} filters for {size} samples at {hertz} Hz between these edges")
    edges, bins = np.array([edge.numpy().item() for edge in (low, high)], FLOAT64), size // 2 + 1
    if not 0 <= edges[0] <= edges[1] < bins * hertz / (size + 1):
        raise InputError(f"{edges[0]} to {edges[1]} Hz is outside the spectrum at a sample rate of {hertz}")
    # The mel scale is proportional to log(1 + f / 700 Hz).
    mels = np.linspace(np.log1p(edges[0] / 700), np.log1p(edges[1] / 700), count + 2, endpoint=False)
    corners = ((size + 1) * 700 * np.expm1(mels)) // hertz
    result = dtype_of(output_datatype)
    dtype = FLOAT64 if result == FLOAT64 else FLOAT32
    left, centre, right = (constant(corners[n : n + count], dtype) for n in range(3))
    position = along(iota(bins, dtype), 0, 2)
    triangle = where(position < centre, (position - left) / (centre - left), (right - position) / (right - centre))
    return where(position.equal(centre), 1, triangle.maximum(0)).cast(result)


def _cosine_window(size: Tensor, coefficients: list[float], output_datatype: int, periodic: int) -> Tensor:
    length, result = size_in(size, "size"), dtype_of(output_datatype)
    if length < 0:
        raise InputError(f"a window cannot have length {length}")
    dtype = FLOAT64 if result == FLOAT64 else FLOAT32
    period = length if periodic else length - 1
    total = constant(coefficients[0], dtype)
    for harmonic, coefficient in enumerate(coefficients[1:], 1):
        total = total + coefficient * root_of_unity(harmonic * iota(length), period, dtype).real
    return total.cast(result)


def _complex(x: Tensor) -> Complex:
    if x.shape[-1] not in (1, 2):
        raise ModelError(f"the last axis must hold a real or a complex number, but has size {x.shape[-1]}")
    parts = [x.widen().slice(-1, n, 1).reshape(x.shape[:-1]) for n in range(x.shape[-1])]
    return Complex(parts[0], parts[1] if len(parts) == 2 else None)


def _stacked(*parts: Tensor) -> Tensor:
    return concat([part.reshape((*part.shape, 1)) for part in parts], -1)

"""Fourier transforms. As in tf2onnx, a complex tensor is a real one whose first axis holds the two parts."""

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("RFFT")
def real_fourier_transform(x: Value, length: Value) -> Value:
    rows, length = x.sizes(0, -1), length.cast(np.int64)
    signal = x.reshape(rows.product(), x.sizes(-1))
    fitted = signal.apply("Pad", x.vector(0, 0, 0, length - x.sizes(-1))).apply("Unsqueeze", [2])
    return fitted.apply("DFT", axis=1, onesided=1).transpose(2, 0, 1).reshape(2, rows, length / 2 + 1)


@translates("Real")
def real(z: Value) -> Value:
    return z.apply("Gather", z.constant(0))


@translates("Imag")
def imaginary(z: Value) -> Value:
    return z.apply("Gather", z.constant(1))


@translates("ComplexAbs")
def magnitude(z: Value) -> Value:
    return (z * z).apply("ReduceSum", [0], keepdims=0).apply("Sqrt")

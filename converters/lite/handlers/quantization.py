"""TensorFlow Lite's conversions between floats and quantised integers. ONNX's own take 16 bits only from opset 21."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from onnxcl.converters.handlers.values import Value, translates


@translates("TFL_QUANTIZE")
def quantize(x: Value, *, scale: Sequence[float], zero_point: Sequence[int], axis: int, to: int) -> Value:
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if _is_byte(dtype, zero_point):
        return _linear("QuantizeLinear", x, scale, zero_point, axis, dtype)
    steps = (x / _along(x, scale, axis)).apply("Round")
    if any(zero_point):
        steps += _along(x, zero_point, axis)
    limits = np.iinfo(dtype)
    highest = np.float32(limits.max)
    if int(highest) > limits.max:
        highest = np.nextafter(highest, np.float32(0))
    return steps.apply("Clip", limits.min, float(highest)).cast(dtype)


@translates("TFL_DEQUANTIZE")
def dequantize(x: Value, *, scale: Sequence[float], zero_point: Sequence[int], axis: int) -> Value:
    if _is_byte(x.dtype, zero_point) or (x.dtype == np.int32 and not any(zero_point)):
        return _linear("DequantizeLinear", x, scale, zero_point, axis, x.dtype)
    steps = x.cast(np.float32)
    if any(zero_point):
        steps -= _along(x, zero_point, axis)
    return steps * _along(x, scale, axis)


def _is_byte(dtype: np.dtype[Any], zero_point: Sequence[int]) -> bool:
    """Whether the type has 8 bits and holds the zero point, which TensorFlow Lite does not demand."""
    return dtype.itemsize == 1 and np.iinfo(dtype).min <= min(zero_point) <= max(zero_point) <= np.iinfo(dtype).max


def _linear(
    operator: str, x: Value, scale: Sequence[float], zero_point: Sequence[int], axis: int, dtype: DTypeLike
) -> Value:
    if len(scale) == 1:
        return x.apply(operator, x.constant(scale[0], np.float32), x.constant(zero_point[0], dtype))
    return x.apply(operator, x.constant(scale, np.float32), x.constant(zero_point, dtype), axis=axis)


def _along(x: Value, values: Sequence[float], axis: int) -> Value:
    shape = [] if len(values) == 1 else [-1, *[1] * (x.rank - axis - 1)]
    return x.constant(np.reshape(values, shape), np.float32)

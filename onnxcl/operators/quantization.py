"""Linear quantization, to and from narrow integers and floats."""

import numpy as np
import onnx

from onnxcl.errors import ModelError
from onnxcl.graph.dims import ceil_div
from onnxcl.graph.dtypes import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    Data,
    DType,
    byte_float,
    element,
    extremes,
    is_float,
    is_integer,
)
from onnxcl.graph.primitives import replaced
from onnxcl.graph.quantized import Dequantize, as_words, pack_codes
from onnxcl.graph.tensor import Tensor, constant, where
from onnxcl.operators.axes import along, repeat
from onnxcl.operators.casts import converted
from onnxcl.operators.checks import dtype_of
from onnxcl.operators.registry import operator

_FEW = 256  # weights: fewer are simply converted


@operator("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` concerns the 8-bit floats alone. Every other type always saturates."""
    dtype = zero.dtype if zero and not output_dtype else dtype_of(output_dtype or onnx.TensorProto.UINT8)
    if zero and zero.dtype != dtype:
        raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    exact = dtype_of(precision) if precision else _division_type(scale.dtype)
    # A kernel divides 16-bit floats as float32, so it takes a cast to round their quotient.
    dividend, divisor = (value.cast(exact, rounds=True).widen() for value in (x, scale))
    steps = (dividend / _spread(divisor, x, axis, block_size)).cast(exact, rounds=True)
    if zero is None and is_float(dtype):
        return converted(steps, dtype, saturate=bool(saturate))  # adding 0 would lose the sign of -0
    return quantized(steps, _spread(zero or constant(0, dtype), x, axis, block_size), saturate=bool(saturate))


@operator("DequantizeLinear")
def dequantize_linear(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if byte_float(dtype) or not is_float(dtype):
        raise ModelError(f"the result cannot be {dtype}: set output_dtype to float32, float16 or bfloat16")
    if (packed := _packed_weights(x, scale, zero, axis, block_size)) is not None:
        return packed.cast(dtype)
    exact = FLOAT32 if is_float(x.dtype) else INT32
    steps = x if zero is None else x.cast(exact) - _spread(zero.cast(exact), x, axis, block_size)
    return (steps.cast(FLOAT32) * _spread(scale.cast(FLOAT32), x, axis, block_size)).cast(dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    low, high = x.min().minimum(0), x.max().maximum(0)
    scale = where(high.equal(low), 1, (high - low) / 255)
    zero = quantized(-low / scale, constant(0, "uint8"))
    return [quantized(x / scale, zero), scale, zero]


def quantized(steps: Tensor, zero: Tensor, *, saturate: bool = True) -> Tensor:
    """`steps + zero`, rounded and saturated to the type of `zero`. For an integer type, ties go to even `steps`."""
    steps = steps.widen()
    if is_float(zero.dtype):
        return converted(steps + zero.cast(steps.dtype), zero.dtype, saturate=saturate)
    return (steps.map("round") + zero.cast(steps.dtype)).clip(*extremes(zero.dtype)).cast(zero.dtype)


def _packed_weights(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int) -> Tensor | None:
    """Known integers of up to 8 bits, as views of a `Dequantize` whose rows lie along their blocks."""
    if x.value is None or scale.value is None or x.value.size < _FEW or x.rank < 2:
        return None
    zero = zero or constant(np.zeros(scale.value.shape, x.dtype))
    is_narrow = is_integer(x.dtype) and element(x.dtype).bits <= 8
    if not is_narrow or zero.value is None or zero.dtype != x.dtype or zero.size != scale.size:
        return None
    if scale.size == 1:
        axis, block_size = 0, 0
    else:
        axis = _check_spread(scale, x, axis, block_size)
        _check_spread(zero, x, axis, block_size)
    place, bits = -1 if block_size > 0 else 0, element(x.dtype).bits
    # Signed codes are shifted up, along with their zero points.
    least = int(extremes(x.dtype)[0])
    codes, zeros = ((y.numpy().astype(np.int16) - least).astype(np.uint8) for y in (x, zero))
    codes = np.moveaxis(codes, axis, place)
    rows = codes.reshape(-1, codes.shape[-1]) if block_size > 0 else codes.reshape(len(codes), -1)
    scales: Data = scale.numpy() if scale.dtype == FLOAT16 else scale.numpy().astype(FLOAT32)
    scales, zeros = (np.moveaxis(y, axis, -1) if block_size > 0 else y for y in (scales, zeros))
    parameters = (constant(y.reshape(len(rows), -1) if y.size > 1 else y.reshape(())) for y in (scales, zeros))
    op = Dequantize(bits, block_size if block_size > 0 else rows.shape[1], rows.shape[1])
    floats = Tensor.make(op, constant(as_words(pack_codes(rows, bits))), *parameters)
    return floats.reshape(codes.shape).move_axis(place, axis)


def _division_type(scale: DType) -> DType:
    """The scale's own type, if that can hold a quotient."""
    if not is_float(scale):
        return FLOAT64
    return FLOAT32 if byte_float(scale) else scale


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """The scales or zero points of a whole tensor, of an axis or of blocks, shaped to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    axis = _check_spread(values, x, axis, block_size)
    if block_size > 0:
        return repeat(values, axis, block_size, each=True).slice(axis, 0, x.shape[axis])
    return along(values, axis, x.rank)


def _check_spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> int:
    """Gives `axis`, counted from the front."""
    axis = x.axis(axis)
    length = x.shape[axis]
    wanted = replaced(x.shape, axis, ceil_div(length, block_size)) if block_size > 0 else (length,)
    if values.shape != wanted:
        raise ModelError(f"the scale and the zero point must be scalars or have shape {wanted}, not {values.shape}")
    return axis

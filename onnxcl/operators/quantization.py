"""Linear quantization, to and from narrow integers and floats."""

import onnx

from onnxcl.errors import ModelError
from onnxcl.graph.dims import ceil_div
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, INT32, DType, byte_float, extremes, is_float
from onnxcl.graph.primitives import replaced
from onnxcl.graph.tensor import Tensor, constant, where
from onnxcl.operators.axes import along, repeat
from onnxcl.operators.casts import converted
from onnxcl.operators.checks import dtype_of
from onnxcl.operators.registry import operator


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


def _division_type(scale: DType) -> DType:
    """The scale's own type, if that can hold a quotient."""
    if not is_float(scale):
        return FLOAT64
    return FLOAT32 if byte_float(scale) else scale


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """The scales or zero points of a whole tensor, of an axis or of blocks, shaped to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    axis = x.axis(axis)
    length = x.shape[axis]
    wanted = replaced(x.shape, axis, ceil_div(length, block_size)) if block_size > 0 else (length,)
    if values.shape != wanted:
        raise ModelError(f"the scale and the zero point must be scalars or have shape {wanted}, not {values.shape}")
    if block_size > 0:
        return repeat(values, axis, block_size, each=True).slice(axis, 0, length)
    return along(values, axis, x.rank)

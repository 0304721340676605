"""Linear quantization, to and from 8-bit and 16-bit integers."""

from __future__ import annotations

from onnxcl.errors import ModelError
from onnxcl.graph.dims import ceil_div
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, INT32, DType, extremes, is_float
from onnxcl.graph.primitives import replaced
from onnxcl.graph.tensor import Tensor, constant, where
from onnxcl.operators.axes import along, repeat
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
    """`saturate` concerns the 8-bit floats alone, which have no kernels. Integers always saturate."""
    if zero is None:
        zero = constant(0, dtype_of(output_dtype) if output_dtype else "uint8")
    elif output_dtype and dtype_of(output_dtype) != zero.dtype:
        raise ModelError(f"output_dtype is {dtype_of(output_dtype)}, but the zero point is {zero.dtype}")
    exact: DType = dtype_of(precision) if precision else scale.dtype if is_float(scale.dtype) else FLOAT64
    steps = x.cast(exact) / _spread(scale.cast(exact), x, axis, block_size)
    return quantized(steps, _spread(zero, x, axis, block_size))


@operator("DequantizeLinear")
def dequantize_linear(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    steps = x if zero is None else x.cast(INT32) - _spread(zero.cast(INT32), x, axis, block_size)
    y = steps.cast(FLOAT32) * _spread(scale.cast(FLOAT32), x, axis, block_size)
    return y.cast(dtype_of(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    low, high = x.min().minimum(0), x.max().maximum(0)
    scale = where(high.equal(low), 1, (high - low) / 255)
    zero = quantized(-low / scale, constant(0, "uint8"))
    return [quantized(x / scale, zero), scale, zero]


def quantized(steps: Tensor, zero: Tensor) -> Tensor:
    """Round `steps` to the even neighbour, count them from `zero`, and saturate to its type."""
    whole = steps.widen().map("round")
    return (whole + zero.cast(whole.dtype)).clip(*extremes(zero.dtype)).cast(zero.dtype)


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

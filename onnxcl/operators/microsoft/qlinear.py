"""Operators on quantized values. Most dequantize, apply the standard operator, and quantize again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, TypeAlias

from onnxcl.errors import ModelError
from onnxcl.graph.dims import product
from onnxcl.graph.dtypes import FLOAT32, DType, is_float
from onnxcl.graph.tensor import Tensor, concat, constant, where
from onnxcl.operators.activations import leaky_relu, sigmoid, softmax
from onnxcl.operators.axes import distinct_axes
from onnxcl.operators.checks import scalar
from onnxcl.operators.microsoft.schema import Bytes, Flag, Floats, contrib
from onnxcl.operators.pooling import average_pool, max_pool
from onnxcl.operators.quantization import dequantize_linear, quantize_linear, quantized
from onnxcl.operators.windows import Window, spatial_rank

Steps: TypeAlias = Annotated[Tensor, "uint8", "int8", "uint16", "int16", "uint4", "int4", "int32"]


@contrib("QuantizeLinear")
def quantize(x: Floats, scale: Floats, zero: Steps | None = None, *, axis: int = 1) -> Tensor:
    if zero and zero.dtype.name == "int32":
        raise ModelError("it cannot quantize to int32")
    return quantize_linear(x, scale, zero, axis=axis)


@contrib("DequantizeLinear")
def dequantize(x: Steps, scale: Floats, zero: Steps | None = None, *, axis: int = 1) -> Tensor:
    return dequantize_linear(x, scale, zero and _of_type(zero, x.dtype), axis=axis)


@contrib("QLinearAdd")
def add(
    a: Bytes,
    a_scale: Floats,
    a_zero: Bytes | None,
    b: Bytes,
    b_scale: Floats,
    b_zero: Bytes | None,
    y_scale: Floats,
    y_zero: Bytes | None = None,
) -> Tensor:
    """Sums that lie on a tie are common, as in GELU's `erf + 1`. Ratios of the scales keep them there."""
    a_ratio, b_ratio = _scale(a_scale) / _scale(y_scale), _scale(b_scale) / _scale(y_scale)
    return _rounded(_centred(a, a_zero) * a_ratio + _centred(b, b_zero) * b_ratio, y_zero, a, b)


@contrib("QLinearMul")
def multiply(
    a: Bytes,
    a_scale: Floats,
    a_zero: Bytes | None,
    b: Bytes,
    b_scale: Floats,
    b_zero: Bytes | None,
    y_scale: Floats,
    y_zero: Bytes | None = None,
) -> Tensor:
    ratio = _scale(a_scale) * _scale(b_scale) / _scale(y_scale)
    return _rounded(_centred(a, a_zero) * _centred(b, b_zero) * ratio, y_zero, a, b)


@contrib("QLinearSigmoid")
def quantized_sigmoid(
    x: Bytes, x_scale: Floats, x_zero: Bytes | None, y_scale: Floats, y_zero: Bytes | None = None
) -> Tensor:
    return _steps(sigmoid(real(x, x_scale, x_zero)), y_scale, y_zero, x)


@contrib("QLinearLeakyRelu")
def quantized_leaky_relu(
    x: Bytes,
    x_scale: Floats,
    x_zero: Bytes | None,
    y_scale: Floats,
    y_zero: Bytes | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _steps(leaky_relu(real(x, x_scale, x_zero), alpha=alpha), y_scale, y_zero, x)


@contrib("QLinearSoftmax")
def quantized_softmax(
    x: Bytes, x_scale: Floats, x_zero: Bytes | None, y_scale: Floats, y_zero: Bytes, *, axis: int = -1, opset_: int
) -> Tensor:
    """As in onnxruntime, a probability of 1 is a whole number of steps."""
    steps = (1 / _scale(y_scale)).map("floor")
    y = softmax(real(x, x_scale, x_zero), axis=axis, opset=opset_)
    return quantized(y * steps, _zero(y_zero, x))


@contrib("QLinearAveragePool")
def quantized_average_pool(
    x: Bytes,
    x_scale: Floats,
    x_zero: Bytes | None,
    y_scale: Floats,
    y_zero: Bytes | None = None,
    *,
    window: Window,
    ceil_mode: Flag = 0,
    channels_last: Flag = 0,
    count_include_pad: Flag = 0,
) -> Tensor:
    """As in onnxruntime, and unlike in AveragePool, what ceil_mode adds to the padding counts with it."""
    image = real(x.move_axis(-1, 1) if channels_last else x, x_scale, x_zero)
    y = average_pool(image, window=window, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    if ceil_mode and count_include_pad:
        for axis, geometry in enumerate(window.axes(image, window.kernel_shape or ()), 2):
            covered = (y.shape[axis] - 1) * geometry.stride + geometry.reach
            image = image.pad(axis, geometry.before, covered - geometry.before - geometry.length)
        y = average_pool(image, window=replace(window, auto_pad="VALID"))
    return _steps(y.move_axis(1, -1) if channels_last else y, y_scale, y_zero, x)


@contrib("QLinearGlobalAveragePool")
def quantized_global_average_pool(
    x: Bytes, x_scale: Floats, x_zero: Bytes, y_scale: Floats, y_zero: Bytes, *, channels_last: Flag = 0
) -> Tensor:
    first = 1 if channels_last else 2
    space = range(first, first + spatial_rank(x))
    ratio = _scale(x_scale) / (_scale(y_scale) * product(x.shape[axis] for axis in space))
    return quantized(_centred(x, x_zero).sum(space, keepdims=True) * ratio, _zero(y_zero, x))


@contrib("QLinearReduceMean")
def quantized_mean(
    x: Bytes,
    x_scale: Floats,
    x_zero: Bytes | None,
    y_scale: Floats,
    y_zero: Bytes | None = None,
    *,
    axes: Sequence[int],
    keepdims: Flag,
) -> Tensor:
    y = real(x, x_scale, x_zero).mean(distinct_axes(x, axes or None), keepdims=bool(keepdims))
    return _steps(y, y_scale, y_zero, x)


@contrib("QLinearConcat")
def quantized_concat(y_scale: Floats, y_zero: Bytes, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise ModelError("each part must come as a tensor, its scale and its zero point")
    parts = [inputs[place : place + 3] for place in range(0, len(inputs), 3)]
    return concat([_steps(real(x, scale, zero), y_scale, y_zero, x) for x, scale, zero in parts], axis)


@contrib("QLinearWhere")
def quantized_where(
    condition: Annotated[Tensor, "bool"],
    a: Bytes,
    a_scale: Floats,
    a_zero: Bytes,
    b: Bytes,
    b_scale: Floats,
    b_zero: Bytes,
    y_scale: Floats,
    y_zero: Bytes,
) -> Tensor:
    return _steps(where(condition, real(a, a_scale, a_zero), real(b, b_scale, b_zero)), y_scale, y_zero, a, b)


@contrib("NhwcMaxPool")
def channels_last_max_pool(x: Bytes, *, window: Window, ceil_mode: Flag = 0) -> Tensor:
    (y,) = max_pool(x.move_axis(-1, 1), window=window, ceil_mode=ceil_mode, outputs=1)
    return y.move_axis(1, -1)


def real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """What `x` stands for, with one scale and one zero point for all of it."""
    return dequantize_linear(x, _scale(scale), _zero(zero, x))


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.cast(FLOAT32) - _zero(zero, x).cast(FLOAT32)


def _steps(y: Tensor, scale: Tensor, zero: Tensor | None, *operands: Tensor) -> Tensor:
    """`y` quantized to the type of the operands."""
    return quantize_linear(y, _scale(scale), _zero(zero, *operands))


def _rounded(steps: Tensor, zero: Tensor | None, *operands: Tensor) -> Tensor:
    """As in onnxruntime's sums and products, a tie goes to the even result with the zero point added."""
    zero = _zero(zero, *operands)
    return quantized(steps + zero.cast(FLOAT32), constant(0, zero.dtype))


def _scale(scale: Tensor) -> Tensor:
    if not is_float(scale.dtype):
        raise ModelError(f"a scale cannot have the type {scale.dtype}")
    return scalar(scale, "a scale").cast(FLOAT32)


def _zero(zero: Tensor | None, *operands: Tensor) -> Tensor:
    zero = scalar(zero, "a zero point") if zero else constant(0, operands[0].dtype)
    for x in operands:
        _of_type(zero, x.dtype)
    return zero


def _of_type(zero: Tensor, dtype: DType) -> Tensor:
    if zero.dtype != dtype:
        raise ModelError(f"{dtype} values do not go with a zero point of type {zero.dtype}")
    return zero

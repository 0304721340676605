"""Operators that draw random numbers, afresh in every call."""

import math
from collections.abc import Sequence

from onnx import TensorProto

from onnxcl.errors import ModelError
from onnxcl.graph.algorithms import cumulative, random_bits
from onnxcl.graph.dims import Dim
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, is_float, widened
from onnxcl.graph.tensor import Tensor, constant, full, iota, where
from onnxcl.operators.checks import dtype_of, scalar
from onnxcl.operators.registry import operator


@operator("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    return random_uniform_like(_blank(shape), dtype=dtype, high=high, low=low, seed=seed)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Tensor, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0, seed: float | None = None
) -> Tensor:
    result = _float_type(x, dtype)
    return (low + (high - low) * _uniform(x.shape, result, seed)).cast(result)


@operator("RandomNormal")
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return random_normal_like(_blank(shape), dtype=dtype, mean=mean, scale=scale, seed=seed)


@operator("RandomNormalLike")
def random_normal_like(
    x: Tensor, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    """Box and Muller's method."""
    result = _float_type(x, dtype)
    radius = (-2 * (1 - _uniform(x.shape, result, seed)).map("log")).map("sqrt")
    angle = 2 * math.pi * _uniform(x.shape, result, seed)
    return (mean + scale * radius * angle.map("cos")).cast(result)


@operator("Bernoulli", since=15)
def bernoulli(probabilities: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    drawn = _uniform(probabilities.shape, probabilities.dtype, seed) < probabilities.widen()
    return drawn.cast(probabilities.dtype if dtype is None else dtype_of(dtype))


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    result = dtype_of(dtype)
    if logits.rank != 2 or logits.shape[1] == 0 or sample_size < 0 or result not in (INT32, INT64):
        raise ModelError(f"it cannot draw {sample_size} {result} sample(s) from logits of shape {logits.shape}")
    batch, classes = logits.shape
    wide = logits.widen().reshape((batch, 1, classes))
    weights = (wide - wide.max(-1, keepdims=True)).map("exp")
    # Rounding must not give an impossible class any probability.
    bounds = where(weights > 0, cumulative("add", weights, -1), 0)
    drawn = (1 - _uniform((batch, sample_size, 1), wide.dtype, seed)) * bounds.max(-1, keepdims=True)
    return where(bounds >= drawn, iota(classes, result), classes - 1).min(-1)


@operator("Dropout", since=12)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int | None = None
) -> list[Tensor]:
    if training is None or not training.numpy().any():
        return [x, full(x.shape, True, bool)]
    wide = x.widen()
    rate = (scalar(ratio, "ratio") if ratio else constant(0.5, FLOAT32)).cast(wide.dtype)
    kept = _uniform(x.shape, x.dtype, seed) >= rate
    return [(wide * kept.cast(wide.dtype) / (1 - rate)).cast(x.dtype), kept]


def _uniform(shape: Sequence[Dim], dtype: DType, seed: float | None) -> Tensor:
    """From 0 up to but never 1, in the type that `dtype` is computed in."""
    if 0 in shape:
        return full(shape, 0, widened(dtype))
    # As many random bits as the mantissa holds: 24, and for a double 29 more.
    leading = random_bits(shape, seed).map("shift_right", 8).cast(widened(dtype)) * 2.0**-24
    if dtype != FLOAT64:
        return leading
    return leading + random_bits(shape, seed).map("shift_right", 3).cast(FLOAT64) * 2.0**-53


def _blank(shape: Sequence[int]) -> Tensor:
    if min(shape, default=0) < 0:
        raise ModelError(f"{list(shape)} is not a shape")
    return full(shape, 0, FLOAT32)


def _float_type(x: Tensor, code: int | None) -> DType:
    dtype = x.dtype if code is None else dtype_of(code)
    if not is_float(dtype):
        raise ModelError(f"it draws floats, not {dtype} values")
    return dtype

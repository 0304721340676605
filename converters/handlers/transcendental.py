"""Logarithms, exponentials and angles, where ONNX has no operator or the plain formula loses digits."""

import math
from typing import Any

import numpy as np

from onnxcl.converters.handlers.arithmetic import multiply_or_zero
from onnxcl.converters.handlers.bits import has_sign_bit
from onnxcl.converters.handlers.values import Value, translates

_FRACTION_DEPTH = 10
_ERFC_VANISHES = 30  # from here on it is 0 even in float64


@translates("Log")
def log(x: Value) -> Value:
    """tf2onnx takes float64 through float32."""
    return x.apply("Log")


@translates("Expm1")
def expm1(x: Value) -> Value:
    wide, coefficients = x.widened(), [1 / math.factorial(power) for power in range(1, 9)]
    return _near_zero(wide, coefficients, wide.apply("Exp") - 1).cast(x.dtype)


@translates("Log1p")
def log1p(x: Value) -> Value:
    wide, coefficients = x.widened(), [-((-1) ** power) / power for power in range(1, 10)]
    return _near_zero(wide, coefficients, (wide + 1).apply("Log")).cast(x.dtype)


def _near_zero(x: Value, coefficients: list[float], elsewhere: Value) -> Value:
    """A power series where the plain formula would lose most of its digits."""
    is_near = abs(x) < 1 / 16
    near = is_near.where(x, 0)  # so that no overflow reaches a gradient
    total = near * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * near
    return is_near.where(total, elsewhere)


@translates("Xlogy")
def xlogy(x: Value, y: Value) -> Value:
    return multiply_or_zero(log(y), x)


@translates("Xlog1py")
def xlog1py(x: Value, y: Value) -> Value:
    return multiply_or_zero(log1p(y), x)


@translates("Erfc")
def erfc(x: Value) -> Value:
    """1 - erf has no digits left in the tail, which a logarithm or a quotient would show. GELU does not mind."""
    if _is_for_gelu(x):
        return 1 - x.apply("Erf")
    wide = x.widened()
    start = 3 if x.dtype == np.float64 else 1.5
    is_tail = wide > start
    tail = _erfc_tail(is_tail.where(wide, start).apply("Min", _ERFC_VANISHES))
    return is_tail.where(tail, 1 - wide.apply("Erf")).cast(x.dtype)


def _is_for_gelu(x: Value) -> bool:
    """TensorFlow writes the exact GELU of v as v / 2 * erfc(-v / √2)."""

    def is_root_half(node: Any) -> bool:
        return bool(node and node.is_const() and np.allclose(np.abs(node.get_tensor_value()), 0.5**0.5, atol=4e-3))

    source = x.graph.get_node_by_output(x.name)
    (result,) = x.graph.get_node_by_name(x.scope).output
    users = x.graph.find_output_consumers(result)
    return source.type == "Mul" and any(map(is_root_half, source.inputs)) and {y.type for y in users} == {"Mul"}


def _erfc_tail(x: Value) -> Value:
    """Laplace's continued fraction, two terms at a time."""
    square = x * x
    fraction = square + (2 * _FRACTION_DEPTH + 0.5)
    for n in range(_FRACTION_DEPTH, 0, -1):
        fraction = square + (2 * n - 1.5) - n * (n - 0.5) / fraction
    return (-square).apply("Exp") * (x / fraction / math.sqrt(math.pi))


@translates("Atan2")
def atan2(y: Value, x: Value) -> Value:
    """The angle from the nearer axis, so that neither the quotient nor its gradient can overflow."""
    dtype, y, x = y.dtype, y.widened(), x.widened()
    is_steep = abs(y) > abs(x)
    short, long = is_steep.where(x, y), is_steep.where(y, x)
    ratio = short / long.equal(0).where(y.constant(1, y.dtype), long)
    are_infinite = abs(short).equal(math.inf)
    angle = are_infinite.where((x * y).apply("Sign"), ratio).apply("Atan")
    signed_pi = has_sign_bit(y).where(y.constant(-math.pi, y.dtype), math.pi)
    return is_steep.where(signed_pi * 0.5 - angle, has_sign_bit(x).where(angle + signed_pi, angle)).cast(dtype)

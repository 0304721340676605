"""Elementwise operations."""

import math
from typing import Any

import numpy as np

from onnxcl.converters.handlers.building import apply, become, handles, scalar
from onnxcl.converters.handlers.values import Value, translates


@handles("Erfc")
def erfc(graph: Any, node: Any) -> None:
    """TensorFlow writes the exact GELU with it."""
    (x,) = node.input
    become(graph, node, "Sub", scalar(graph, 1, like=x), apply(graph, "Erf", x))


@translates("FloorDiv")
def floor_div(a: Value, b: Value) -> Value:
    if a.dtype.kind not in "iu":
        return (a / b).apply("Floor")
    quotient = a / b
    return quotient if a.dtype.kind == "u" else quotient - _was_rounded_up(a - quotient * b, b).cast(a.dtype)


@translates("FloorMod")
def floor_mod(a: Value, b: Value) -> Value:
    if a.dtype.kind in "iu":
        return a.apply("Mod", b)
    remainder = a.apply("Mod", b, fmod=1)
    return _was_rounded_up(remainder, b).where(remainder + b, remainder)


def _was_rounded_up(remainder: Value, divisor: Value) -> Value:
    """Whether a division towards zero gave more than its floor."""
    return ((remainder < 0) & (divisor > 0)).apply("Or", (remainder > 0) & (divisor < 0))


@translates("Expm1")
def expm1(x: Value) -> Value:
    return _near_zero(x, [1 / math.factorial(power) for power in range(1, 9)], x.apply("Exp") - 1)


@translates("Log1p")
def log1p(x: Value) -> Value:
    return _near_zero(x, [-((-1) ** power) / power for power in range(1, 10)], (x + 1).apply("Log"))


def _near_zero(x: Value, coefficients: list[float], elsewhere: Value) -> Value:
    """A power series where the plain formula would lose most of its digits."""
    is_near = x.apply("Abs") < 1 / 16
    near = is_near.where(x, 0)  # so that no overflow reaches a gradient
    total = near * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * near
    return is_near.where(total, elsewhere)


@translates("DivNoNan")
def divide_or_zero(x: Value, y: Value) -> Value:
    """The zero is kept out of the division too, or the gradient would be NaN."""
    usable = y.apply("Equal", 0).apply("Not")
    return usable.where(x / usable.where(y, 1), 0)


@handles("Bitcast")
def sign_bit(graph: Any, node: Any) -> None:
    """Only as Keras's argmax uses it, to tell -0 from 0: this opset cannot show a float's other bits."""
    x, lowest = Value(graph, node.input[0], node.name), np.iinfo(np.int32).min

    def masks_sign(user: Any) -> bool:
        masks = [mask.get_tensor_value() for mask in user.inputs if mask.is_const()]
        return bool(user.type == "BitwiseAnd" and masks == [lowest])

    if x.dtype != np.float32 or not all(map(masks_sign, graph.find_output_consumers(node.output[0]))):
        raise ValueError("ONNX cannot reinterpret bits")
    negative = x + x.constant(1, x.dtype) / x < 0
    become(graph, node, "Identity", (negative.cast(np.int32) * lowest).name)

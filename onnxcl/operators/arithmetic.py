"""Elementwise mathematics, comparisons and logic."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, INT64, element, is_float
from onnxcl.graph.primitives import common_dtype
from onnxcl.graph.tensor import Tensor, constant, full, where
from onnxcl.operators.checks import scalar
from onnxcl.operators.registry import operator

# The operators that are the row of `FUNCTIONS` with their name, or that row folded over their inputs.
_TRIGONOMETRIC = ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh", "Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh")
_UNARY = ("Abs", "Neg", "Ceil", "Floor", "Round", "Sqrt", "Exp", "Expm1", "Log1p", "Not", *_TRIGONOMETRIC)
_FOLDED = ("Add", "Sub", "Mul", "Div", "Max", "Min", "And", "Or", "Xor", "Equal", "Less")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MOST_FACTORS = 8  # each multiplication rounds, so a longer product is less exact than `pow`


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.map(function)


def _folded(function: str) -> Callable[..., Tensor]:
    if function in ("max", "min"):
        # The gradient of a tie goes to the second argument, and TensorFlow gives it to the first input.
        return lambda *inputs: reduce(lambda a, b: b.map(function, a), inputs)
    return lambda *inputs: reduce(lambda a, b: a.map(function, b), inputs)


for _name in _UNARY:
    operator(_name, since=1)(_unary(_name.lower()))
for _name in _FOLDED:
    operator(_name)(_folded(_name.lower()))
operator("BitwiseNot", since=1)(_unary("not"))
operator("BitwiseAnd")(_folded("and"))
operator("BitwiseOr")(_folded("or"))
operator("BitwiseXor")(_folded("xor"))
operator("LessOrEqual")(_folded("less_equal"))


@operator("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("Where")
def where_(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return where(condition, x, y)


@operator("Sum")
def sum_(*inputs: Tensor) -> Tensor:
    return _wide_sum(inputs).cast(inputs[0].dtype)


@operator("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return (_wide_sum(inputs) / len(inputs)).cast(inputs[0].dtype)


@operator("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    # Opset 9 allows integers.
    return (x if is_float(x.dtype) else x.cast(FLOAT64)).map("erf").cast(x.dtype)


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    if element(x.dtype).kind == "unsigned":
        return x.minimum(1)
    return where(x > 0, 1, where(x < 0, -1, x))


@operator("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return ~x.equal(x)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = x.widen()  # most 8-bit floats have no infinity to compare with
    if detect_negative and detect_positive:
        return abs(x).equal(math.inf)
    if detect_negative or detect_positive:
        return x.equal(math.inf if detect_positive else -math.inf)
    return full(x.shape, False, bool)


@operator("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX) -> Tensor:
    return x.widen().clip(min, max).cast(x.dtype)


@operator("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if is_float(x.dtype):  # a bound that is left out is the largest finite value, not infinity
        largest = float(np.nextafter(np.array(math.inf, x.dtype), np.array(0, x.dtype)))
        low, high = low or constant(-largest, x.dtype), high or constant(largest, x.dtype)
    x = x if low is None else x.maximum(scalar(low, "min"))
    return x if high is None else x.minimum(scalar(high, "max"))


@operator("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"direction must be 'LEFT' or 'RIGHT', not {direction!r}")
    return x.map(f"shift_{direction.lower()}", count)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    rest = a.map("rem", b)
    if fmod or element(a.dtype).kind == "unsigned":
        return rest
    # The sign is tested without comparing with zero, which for a symbolic size would guard on its divisibility.
    rest = where(where(b < 0, -rest, rest) < 0, rest + b, rest)
    return where(b < 0, -abs(rest), abs(rest)) if is_float(a.dtype) else rest  # a zero takes the sign of `b` too


@operator("Pow")
def pow_(x: Tensor, y: Tensor) -> Tensor:
    if y.value is not None and y.value.size == 1:
        exponent = y.value.item()
        if (power := _constant_power(x.widen(), exponent)) is not None:
            return power.cast(x.dtype).reshape((*[1] * (y.rank - x.rank), *x.shape))
    if not is_float(x.dtype):
        return _integer_to_float_power(x, y) if is_float(y.dtype) else _integer_power(x, y)
    dtype = FLOAT64 if FLOAT64 in (x.dtype, y.dtype) else FLOAT32
    power = x.cast(dtype).map("pow", y.cast(dtype))
    if not is_float(y.dtype):  # a large odd integer becomes an even float
        power = where((x < 0) & (y & 1).equal(1), -abs(power), power)
    return power.cast(x.dtype)


def _wide_sum(inputs: tuple[Tensor, ...]) -> Tensor:
    common_dtype(*(x.spec for x in inputs))  # widening would hide a mixture
    return reduce(Tensor.__add__, map(Tensor.widen, inputs))


def _constant_power(x: Tensor, exponent: float) -> Tensor | None:
    """`x` to a power that has a cheaper form than `pow`, or None."""
    if is_float(x.dtype) and exponent in (0.5, -0.5):
        root = where(x.equal(-math.inf), math.inf, abs(x.map("sqrt")))  # where `pow` and `sqrt` differ: -inf and -0
        return root if exponent > 0 else 1 / root
    if is_float(x.dtype) and exponent in (-1, -2):
        return _repeated_product(1 / x, int(-exponent))
    if 0 <= exponent <= (_MOST_FACTORS if is_float(x.dtype) else 64) and exponent % 1 == 0:
        return _repeated_product(x, int(exponent))
    return None


def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count < 2:
        return x if count else full(x.shape, 1, x.dtype)
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """Square and multiply: exact, where a float holds only 53 bits.

    Beyond the 63rd power all but -1, 0 and 1 overflow, and those depend on the exponent's parity alone.
    """
    bits = where((y < 0) | (y > 63), (y & 1) + 62, y)
    power, square = constant(1, x.dtype), x
    for bit in range(6):
        power = where((bits & 2**bit).equal(0), power, power * square)
        square = square * square
    return where((y < 0) & ~abs(x).equal(1), 0, power)


def _integer_to_float_power(x: Tensor, y: Tensor) -> Tensor:
    y = y.cast(FLOAT64)
    # A device's `pow` may fall 16 units in the last place short, which would truncate the root of 9 to 2.
    rooted = x.cast(FLOAT64).map("pow", y) * (1 + 2**-47)
    whole = _integer_power(x, y.clip(-(2**62), 2**62).cast(INT64))
    return where(y.map("floor").equal(y), whole, rooted.cast(x.dtype))

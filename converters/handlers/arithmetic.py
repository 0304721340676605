"""Sums, quotients, remainders, powers and rounding."""

import math
import operator
from functools import reduce

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("AddN")
def add_all(*terms: Value) -> Value | None:
    """ONNX's Sum takes only floats."""
    return reduce(operator.add, terms) if terms[0].is_integer else None


@translates("Inv")
def reciprocal(x: Value) -> Value:
    return x.apply("Reciprocal")


@translates("Round")
def round_to_even(x: Value) -> Value | None:
    return x if x.is_integer else None


@translates("Relu")
def relu(x: Value) -> Value | None:
    return x if x.dtype.kind == "u" else None


@translates("ClipByValue")
def clip(x: Value, low: Value, high: Value) -> Value | None:
    """ONNX's Clip takes only scalars, and where they cross it gives the upper bound and not the lower."""
    least, most = low.known, high.known
    if least is not None and most is not None and least.ndim == most.ndim == 0 and least <= most:
        return None
    x = (high < x).where(high, x)
    return (x < low).where(low, x)


@translates("Pow")
def power(base: Value, exponent: Value) -> Value | None:
    """Square and multiply, so that integers wrap as in TensorFlow. onnxruntime takes them through a double."""
    known = exponent.known
    if not base.is_integer or (known is not None and known.size == 1 and known.item() <= 3):
        return None
    largest = np.iinfo(base.dtype).max if known is None else int(known.max(initial=1))
    result = base.constant(1, base.dtype)
    for bit in range(largest.bit_length()):
        result = exponent.apply("BitwiseAnd", 1 << bit).equal(0).where(result, result * base)
        base = base * base
    return result


@translates("TruncateDiv")
def truncate_div(a: Value, b: Value) -> Value:
    quotient = a / b
    return quotient if a.is_integer else (quotient < 0).where(quotient.apply("Ceil"), quotient.apply("Floor"))


@translates("Mod", "TruncateMod")
def truncate_mod(a: Value, b: Value) -> Value:
    """onnxruntime takes integers through a double for `fmod`."""
    return a - a / b * b if a.is_integer else a.apply("Mod", b, fmod=1)


@translates("FloorDiv")
def floor_div(a: Value, b: Value) -> Value:
    if not a.is_integer:
        return (a / b).apply("Floor")
    quotient = a / b
    return quotient if a.dtype.kind == "u" else quotient - _was_rounded_up(a - quotient * b, b).cast(a.dtype)


@translates("FloorMod")
def floor_mod(a: Value, b: Value) -> Value:
    if a.is_integer:
        return a.apply("Mod", b)
    remainder = a.apply("Mod", b, fmod=1)
    return _was_rounded_up(remainder, b).where(remainder + b, remainder)


def _was_rounded_up(remainder: Value, divisor: Value) -> Value:
    """Whether a division towards zero gave more than its floor."""
    return ((remainder < 0) & (divisor > 0)) | ((remainder > 0) & (divisor < 0))


def divide_where(usable: Value, x: Value, y: Value) -> Value:
    """Zero elsewhere. There the divisor is kept out of the division too, or the gradient would be NaN."""
    return usable.where(x / usable.where(y, 1), 0)


@translates("DivNoNan")
def divide_or_zero(x: Value, y: Value) -> Value:
    return divide_where(~y.equal(0), x, y)


@translates("Xdivy")
def zero_or_divide(x: Value, y: Value) -> Value:
    return divide_where(~x.equal(0), x, y)


@translates("MulNoNan")
def multiply_or_zero(x: Value, y: Value) -> Value:
    """A finite `x` stays, since it is the gradient of `y` even at 0."""
    return ((abs(x) < math.inf) | ~y.equal(0)).where(x, 0) * y

"""Conversions between element types."""

from onnxcl.errors import ModelError
from onnxcl.graph.dtypes import (
    FLOAT32,
    FLOAT64,
    INT32,
    DType,
    byte_float,
    element,
    is_float,
    is_integer,
    widened,
)
from onnxcl.graph.tensor import Tensor, where
from onnxcl.operators.checks import dtype_of
from onnxcl.operators.registry import operator

# The bits of some float32 values. The least power, 2⁻¹²⁷, is a denormal.
_LEAST_POWER, _LEAST_NORMAL, _GREATEST_POWER, _INFINITY = 0x400000, 0x800000, 0x7F000000, 0x7F800000
_E8M0_NAN = 255
_CARRIES = {"down": 0, "nearest": _LEAST_NORMAL // 2, "up": _LEAST_NORMAL - 1}


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, dtype_of(to), saturate=bool(saturate), round_mode=round_mode)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, like.dtype, saturate=bool(saturate), round_mode=round_mode)


@operator("BitCast", since=26)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if element(x.dtype).bits != element(dtype).bits:
        raise ModelError(f"{x.dtype} has {element(x.dtype).bits} bits, but {dtype} has {element(dtype).bits}")
    return x.bitcast(dtype)


def converted(x: Tensor, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """A cast by ONNX's rules. `saturate` concerns the 8-bit floats, and `round_mode` the one without a mantissa.

    Infinity saturates too. The tables before opset 24 make it NaN in the types without -0, but neither onnxruntime nor
    ONNX's reference does that.
    """
    if is_integer(dtype) and element(dtype).unused_bits and is_float(x.dtype):
        # ONNX leaves a value out of range undefined. It wraps in onnxruntime, as it does into the wider integers.
        return x.widen().cast(INT32).cast(dtype)
    if x.dtype == FLOAT64 and widened(dtype) != dtype:
        x = _rounded_to_odd(x)
    if (form := byte_float(dtype)) is None:
        return x.cast(dtype, rounds=True)
    x = x.cast(FLOAT32)
    if not form.mantissa:
        return _exponents(x, saturate, round_mode).bitcast(dtype)
    return (x.clip(-form.greatest, form.greatest) if saturate and form.special != "none" else x).cast(dtype)


def _rounded_to_odd(x: Tensor) -> Tensor:
    """float64 as float32, with the last bit set if any was lost. Rounding that again is like rounding `x` once."""
    nearest = x.cast(FLOAT32)
    back = nearest.cast(FLOAT64)
    towards_zero = nearest.bitcast(INT32) - (abs(back) > abs(x)).cast(INT32)
    return (towards_zero | (~back.equal(x)).cast(INT32)).bitcast(FLOAT32)


def _exponents(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """The float8e8m0 codes of float32 magnitudes. Integers find them even on a device that flushes denormals."""
    if round_mode not in _CARRIES:
        raise ModelError(f"round_mode must be 'up', 'down' or 'nearest', not {round_mode!r}")
    size = x.bitcast(INT32) & 0x7FFFFFFF  # without the sign
    inside = size.clip(_LEAST_POWER, _GREATEST_POWER)
    # The denormals from the least power on are stretched to fill a whole exponent, like the floats above them.
    even = where(inside < _LEAST_NORMAL, (inside - _LEAST_POWER) * 2, inside)
    codes = (even + _CARRIES[round_mode]).map("shift_right", 23)
    has_code = size <= _INFINITY if saturate else size.equal(inside)
    return where(has_code, codes, _E8M0_NAN).cast("uint8")

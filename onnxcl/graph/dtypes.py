"""Element types: how each is stored on a device, and the C type that it is computed in."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxcl.errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]
Data: TypeAlias = NDArray[Any]

BOOL, INT32, INT64 = np.dtype("bool"), np.dtype("int32"), np.dtype("int64")
FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")


@dataclass(frozen=True)
class ByteFloat:
    """The layout of a float of 8 bits or fewer. One without a mantissa has no sign and no zero either."""

    bits: int
    mantissa: int
    bias: int
    # What is not a number: the last exponent, as in IEEE 754; the last code of each sign; the code of -0; or nothing.
    special: Literal["infinity", "nan", "one nan", "none"]

    @property
    def sign(self) -> int:
        """The sign bit. In a type without one, it lies just above the code."""
        return 1 << (self.bits - 1 if self.mantissa else self.bits)

    @property
    def last(self) -> int:
        """The code of the greatest finite value."""
        reserved = {"infinity": 1 << self.mantissa, "nan": 1}.get(self.special, 0)
        return self.sign - 1 - reserved

    @property
    def greatest(self) -> float:
        exponent, fraction = divmod(self.last, 1 << self.mantissa)
        return (1 + fraction / (1 << self.mantissa)) * 2.0 ** (exponent - self.bias)

    @property
    def finest(self) -> int:
        """The exponent of the least denormal."""
        return 1 - self.bias - self.mantissa

    @property
    def dropped(self) -> int:
        """How many bits of a float32's mantissa do not fit."""
        return 23 - self.mantissa


BYTE_FLOATS = {
    "float8_e4m3fn": ByteFloat(8, 3, 7, "nan"),
    "float8_e4m3fnuz": ByteFloat(8, 3, 8, "one nan"),
    "float8_e5m2": ByteFloat(8, 2, 15, "infinity"),
    "float8_e5m2fnuz": ByteFloat(8, 2, 16, "one nan"),
    "float8_e8m0fnu": ByteFloat(8, 0, 127, "nan"),
    "float6_e2m3fn": ByteFloat(6, 3, 1, "none"),
    "float6_e3m2fn": ByteFloat(6, 2, 3, "none"),
    "float4_e2m1fn": ByteFloat(4, 1, 1, "none"),
}


@dataclass(frozen=True)
class Element:
    """How a type is stored and computed. In the C texts `{0}` is the value, and `{n}` its lanes (empty for one)."""

    kind: str  # "float", "signed", "unsigned" or "bool"
    storage: str
    compute: str
    decode: str = "{0}"
    encode: str = "{0}"
    unused_bits: int = 0  # a value under 8 bits has a byte to itself, and lies in its low end

    @property
    def item_bytes(self) -> int:
        return {"char": 1, "short": 2, "int": 4, "float": 4, "long": 8, "double": 8}[self.storage.removeprefix("u")]

    @property
    def bits(self) -> int:
        return 8 * self.item_bytes - self.unused_bits


def _short_integer(bits: int, *, signed: bool) -> Element:
    low_bits = f"convert_uchar{{n}}(convert_uchar{{n}}({{0}}) & (uchar){2**bits - 1})"
    if not signed:
        return Element("unsigned", "uchar", "uchar", low_bits, low_bits, 8 - bits)
    sign = f"(uchar){2 ** (bits - 1)}"
    return Element("signed", "uchar", "char", f"convert_char{{n}}(({low_bits} ^ {sign}) - {sign})", low_bits, 8 - bits)


ELEMENTS = {
    "bool": Element("bool", "uchar", "int", "(convert_int{n}({0} != (uchar)0) & 1)", "convert_uchar{n}({0})"),
    "int8": Element("signed", "char", "char"),
    "int16": Element("signed", "short", "short"),
    "int32": Element("signed", "int", "int"),
    "int64": Element("signed", "long", "long"),
    "uint8": Element("unsigned", "uchar", "uchar"),
    "uint16": Element("unsigned", "ushort", "ushort"),
    "uint32": Element("unsigned", "uint", "uint"),
    "uint64": Element("unsigned", "ulong", "ulong"),
    "float16": Element("float", "ushort", "float", "from_float16_{n}({0})", "to_float16_{n}({0})"),
    "bfloat16": Element("float", "ushort", "float", "from_bfloat16_{n}({0})", "to_bfloat16_{n}({0})"),
    "float32": Element("float", "float", "float"),
    "float64": Element("float", "double", "double"),
    **{f"int{bits}": _short_integer(bits, signed=True) for bits in (2, 4)},
    **{f"uint{bits}": _short_integer(bits, signed=False) for bits in (2, 4)},
    **{
        name: Element("float", "uchar", "float", f"from_{name}_{{n}}({{0}})", f"to_{name}_{{n}}({{0}})", 8 - form.bits)
        for name, form in BYTE_FLOATS.items()
    },
}
# The ways to keep a float16 or float32 tensor. Matrix units truncate a tf32 operand, so it is rounded when stored.
AS_FLOAT16, AS_FLOAT32 = ELEMENTS["float16"], ELEMENTS["float32"]
AS_BFLOAT16 = ELEMENTS["bfloat16"]
AS_UPPER_HALF = replace(AS_BFLOAT16)  # the same, of values that need no rounding
AS_TFLOAT32 = Element("float", "float", "float", encode="to_tfloat32_{n}({0})")


@cache  # NumPy is slow to spell out a type's name
def element(dtype: DType) -> Element:
    if dtype.name not in ELEMENTS:
        raise UnsupportedError(f"{'string' if dtype.kind in 'OUS' else dtype.name} tensors have no kernels")
    return ELEMENTS[dtype.name]


def is_float(dtype: DType) -> bool:
    return element(dtype).kind == "float"


def is_integer(dtype: DType) -> bool:
    return element(dtype).kind in ("signed", "unsigned")


def byte_float(dtype: DType) -> ByteFloat | None:
    return BYTE_FLOATS.get(dtype.name) if dtype.itemsize == 1 else None


def widened(dtype: DType) -> DType:
    """The type whose arithmetic stands in for that of `dtype`: float32 for the narrower floats."""
    return FLOAT32 if element(dtype).compute == "float" else dtype


def fits_float16(values: Data) -> bool:
    """Whether the largest value neither overflows a half nor sinks to where halves lose their precision."""
    return bool(2**-10 <= max(values.max(), -values.min()) <= np.finfo(FLOAT16).max)


def round_to_bfloat16(values: Data) -> Data:
    """From float32 to float32. NumPy lacks the type, and the package that adds it is slow to import."""
    bits = np.asarray(values, FLOAT32).view(np.uint32)
    nearest_even = (bits + np.uint32(0x7FFF) + (bits >> 16 & np.uint32(1))) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(values), np.float32(np.nan), np.asarray(nearest_even).view(FLOAT32))


def stored_as(values: Data, row: Element) -> Data:
    """Float32 `values` in one of the narrower forms."""
    if row is AS_FLOAT16:
        return values.astype(FLOAT16, order="C")
    if row is AS_UPPER_HALF:
        return values[..., None].view(np.uint16)[..., 1]  # a view, like the weights that stay float32
    if row is AS_BFLOAT16:
        return (round_to_bfloat16(values).view(np.uint32) >> 16).astype(np.uint16, order="C")
    last_place = 1 << 13  # tf32 has 13 bits of mantissa fewer
    bits = np.ascontiguousarray(values).view(np.uint32)
    rounded = ((bits + last_place // 2) & (2**32 - last_place)).view(FLOAT32)
    return np.where(np.isnan(values), values, rounded)


def extremes(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value, infinities included where the type has them."""
    if is_integer(dtype):
        count = 1 << element(dtype).bits
        return (0, count - 1) if element(dtype).kind == "unsigned" else (-count // 2, count // 2 - 1)
    if (form := byte_float(dtype)) and form.special != "infinity":
        least = -form.greatest if form.mantissa else 2.0**-form.bias
        return least, form.greatest
    return (-np.inf, np.inf) if is_float(dtype) else (False, True)

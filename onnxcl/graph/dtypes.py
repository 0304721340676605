"""Element types: how each is stored on a device, and the C type that it is computed in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxcl.errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]
Data: TypeAlias = NDArray[Any]

BOOL, INT32, INT64 = np.dtype("bool"), np.dtype("int32"), np.dtype("int64")
FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")


@dataclass(frozen=True)
class Element:
    """One row of the table. In the C texts `{0}` is the value and `{n}` its number of lanes, empty for one."""

    kind: str  # "float", "signed", "unsigned" or "bool"
    storage: str
    compute: str
    decode: str = "{0}"
    encode: str = "{0}"

    @property
    def item_bytes(self) -> int:
        return {"char": 1, "short": 2, "int": 4, "float": 4, "long": 8, "double": 8}[self.storage.removeprefix("u")]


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
}
# Narrower ways to keep a float32 tensor. Tensor cores cut a tf32 operand short, so it is rounded when it is stored.
AS_FLOAT16 = ELEMENTS["float16"]
AS_TFLOAT32 = Element("float", "float", "float", encode="to_tfloat32_{n}({0})")
_by_dtype: dict[DType, Element] = {}  # NumPy is slow to spell out a type's name


def element(dtype: DType) -> Element:
    if dtype not in _by_dtype:
        if dtype.name not in ELEMENTS:
            raise UnsupportedError(f"{'string' if dtype.kind in 'OUS' else dtype.name} tensors have no kernels")
        _by_dtype[dtype] = ELEMENTS[dtype.name]
    return _by_dtype[dtype]


def is_float(dtype: DType) -> bool:
    return element(dtype).kind == "float"


def is_integer(dtype: DType) -> bool:
    return element(dtype).kind in ("signed", "unsigned")


def widened(dtype: DType) -> DType:
    """The type whose arithmetic stands in for that of `dtype`: float32 for the 16-bit floats."""
    return FLOAT32 if element(dtype).compute == "float" else dtype


def fits_float16(values: Data) -> bool:
    """Whether the largest value neither overflows a half nor sinks to where halves lose their precision."""
    return bool(2**-10 <= max(values.max(), -values.min()) <= np.finfo(FLOAT16).max)


def stored_as(values: Data, row: Element) -> Data:
    """Float32 `values` in one of the narrower forms."""
    if row is AS_FLOAT16:
        return values.astype(FLOAT16, order="C")
    rounded = ((np.ascontiguousarray(values).view(np.uint32) + 0x1000) & 0xFFFFE000).view(FLOAT32)
    return np.where(np.isnan(values), values, rounded)


def extremes(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value, infinities included."""
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-np.inf, np.inf) if is_float(dtype) else (False, True)

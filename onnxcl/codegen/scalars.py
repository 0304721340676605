"""C expressions for constants, casts and scalar functions, one lane or several at a time."""

import math
from typing import Any, NamedTuple

import numpy as np

from onnxcl.graph.contractions import Zeros
from onnxcl.graph.dtypes import BOOL, DType, byte_float, element, is_float
from onnxcl.graph.functions import FUNCTIONS

_SIGNED = {"char": "char", "short": "short", "int": "int", "long": "long", "float": "int", "double": "long"}


class Value(NamedTuple):
    """A C expression that needs no brackets."""

    text: str
    lanes: int


def suffix(lanes: int) -> str:
    return str(lanes) if lanes > 1 else ""


def c_type(dtype: DType, lanes: int = 1) -> str:
    return element(dtype).compute + suffix(lanes)


def spread(value: Value, dtype: DType, lanes: int) -> str:
    return value.text if value.lanes == lanes else f"(({c_type(dtype, lanes)}){value.text})"


def literal(number: Any, dtype: DType) -> str:
    compute = c_type(dtype)
    if element(dtype).kind != "float":
        number = int(number)
        return f"(({compute}){number if abs(number) < 2**31 else f'{number % 2**64:#x}'})"
    if byte_float(dtype):  # by its code, which keeps a NaN's bits and a value that is denormal as a float
        return element(dtype).decode.format(f"(uchar){np.asarray(number).astype(dtype).view(np.uint8)}", n="")
    number = float(number)
    if math.isnan(number):
        return f"(({compute})NAN)"
    if math.isinf(number):
        return f"(({compute})INFINITY)" if number > 0 else f"(({compute})-INFINITY)"
    return f"({number!r}f)" if compute == "float" else f"({number!r})"


def call(function: str, arguments: list[str], dtype: DType, lanes: int) -> str:
    """A row of FUNCTIONS, on arguments of `dtype` that all have `lanes` lanes."""
    signed = _SIGNED[c_type(dtype).removeprefix("u")] + suffix(lanes)
    texts, row = FUNCTIONS[function].c, element(dtype)
    text = texts["double" if row.compute == "double" and "double" in texts else row.kind]
    return text.format(*arguments, T=c_type(dtype, lanes), S=signed, U="u" + signed, n=suffix(lanes))


def cast(value: Value, source: DType, dtype: DType) -> str:
    text, n = value.text, suffix(value.lanes)
    if dtype == BOOL:
        return f"convert_int{n}({text} != ({c_type(source, value.lanes)})0) & 1"
    row = element(dtype)
    if element(source).kind == "float" and row.kind != "float" and dtype.itemsize < 4:
        text = f"convert_int{n}({text})"  # so that a value out of range wraps, as it does on the host
    text = f"convert_{row.compute}{n}({text})"
    if any((form := byte_float(side)) and form.special == "infinity" for side in (source, dtype)) and is_float(dtype):
        text = _without_payload(text, dtype, value.lanes)
    # A narrow float is computed in a wider type, but a cast to it must round.
    return row.decode.format(row.encode.format(text, n=n), n=n)


def bitcast(value: Value, source: DType, dtype: DType) -> str:
    n, row = suffix(value.lanes), element(dtype)
    return row.decode.format(f"as_{row.storage}{n}({element(source).encode.format(value.text, n=n)})", n=n)


def weighted_mean(sums: str, total: str, zeros: Zeros, lanes: int) -> str:
    """The result of attention, from the weighted sum of values and the sum of their weights."""
    quotient = f"{sums} * (1 / {total})"
    is_zero = {"never": None, "if masked": f"{total} == 0", "if undefined": f"!({total} > 0)"}[zeros]
    return quotient if is_zero is None else f"({is_zero} ? (float{suffix(lanes)})0 : {quotient})"


def _without_payload(text: str, dtype: DType, lanes: int) -> str:
    """Loads and stores keep the bits of a NaN, for a bitcast's sake. A cast keeps only its sign, as in ml_dtypes."""
    plain = f"({c_type(dtype, lanes)})as_float(0x7fc00000)"
    return f"({text} != {text} ? copysign({plain}, {text}) : {text})"

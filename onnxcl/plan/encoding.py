"""Plans as JSON. Nothing is unpickled: only the listed types can come back."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from onnxcl.graph.dims import Call, Expr, Guard, Symbol, hint
from onnxcl.graph.dtypes import DType
from onnxcl.graph.primitives import Constant, Spec
from onnxcl.graph.tiles import Problem, Tile
from onnxcl.plan.plan import InPlace, Launch, Operand, Plan, Scratch
from onnxcl.plan.signature import Signature

_RECORDS = (Call, Constant, Guard, InPlace, Launch, Operand, Plan, Problem, Scratch, Signature, Spec, Symbol, Tile)


def _dtype(name: str) -> DType:
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # slow to import, and few models need it

        dtype: DType = np.dtype(getattr(ml_dtypes, name))
        return dtype


_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in _RECORDS},
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *pairs: dict(pairs),
    "bytes": bytes.fromhex,
    "dtype": _dtype,
    "array": lambda text, dtype, shape: np.frombuffer(b64decode(text), dtype).reshape(shape),
    "Expr": Expr,
    "sizes": lambda shape, sizes: np.array(sizes, object).reshape(shape),
}


def encode(value: Any) -> Any:
    """A list stands for a call: the maker's name, then its arguments. Large arrays are better kept apart.

    A plan repeats a few long expressions thousands of times, so each is spelled out once and then known by its number.
    """
    numbers: dict[tuple[str, int], int] = {}

    def call(name: str, *arguments: Any) -> list[Any]:
        return [name, *map(visit, arguments)]

    def visit(value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.integer):
            return int(value)
        if isinstance(value, Expr):
            key = value.key, hint(value)  # two signatures give their symbols the same names
            if key in numbers:
                return ["again", numbers[key]]
            spelled = call("Expr", value.terms)
            numbers[key] = len(numbers)
            return spelled
        if isinstance(value, np.ndarray) and value.dtype != object:
            return call("array", b64encode(value.tobytes()).decode(), value.dtype, value.shape)
        return call(*_recipe(value))

    return visit(value)


def decode(value: Any) -> Any:
    expressions: list[Expr] = []
    makers: dict[str, Callable[..., Any]] = _MAKERS | {"again": expressions.__getitem__}

    def visit(call: list[Any]) -> Any:
        result = makers[call[0]](*[visit(x) if isinstance(x, list) else x for x in call[1:]])
        if call[0] == "Expr":
            expressions.append(result)
        return result

    return visit(value)


def _recipe(value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.dtype):
        return "dtype", value.name
    if isinstance(value, np.ndarray):
        return "sizes", value.shape, tuple(value.flat)
    if isinstance(value, bytes):
        return "bytes", value.hex()
    if isinstance(value, dict):
        return "dict", *value.items()
    if isinstance(value, frozenset):
        return "frozenset", *sorted(value)
    if isinstance(value, Symbol):
        return "Symbol", value.key, value.low, value.high, value.hint
    if isinstance(value, Call):
        return "Call", value.operation, value.a, value.b
    if is_dataclass(value):
        return type(value).__name__, *(getattr(value, field.name) for field in fields(value))
    assert isinstance(value, tuple), f"{type(value)} is not plain data"
    return type(value).__name__, *value

"""Plans as JSON, with their arrays kept apart. Nothing is unpickled: only the listed types can come back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from onnxcl.graph.dims import Call, Expr, Guard, Symbol
from onnxcl.graph.dtypes import Data
from onnxcl.graph.primitives import Constant, Spec
from onnxcl.plan.plan import Launch, Operand, Plan, Scratch
from onnxcl.plan.signature import Signature
from onnxcl.plan.target import Options, Target
from onnxcl.plan.tiles import Problem, Tile

_RECORDS = (
    Call,
    Constant,
    Guard,
    Launch,
    Operand,
    Options,
    Plan,
    Problem,
    Scratch,
    Signature,
    Spec,
    Symbol,
    Target,
    Tile,
)
_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in _RECORDS},
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *pairs: dict(pairs),
    "bytes": bytes.fromhex,
    "dtype": np.dtype,
    "Expr": Expr,
    "sizes": lambda shape, sizes: np.array(sizes, object).reshape(shape),
}


def encode(value: Any, keep: Callable[[Data], str]) -> Any:
    """A list stands for a call: the maker's name, then its arguments. `keep` stores an array and names it."""

    def call(name: str, *arguments: Any) -> list[Any]:
        return [name, *(encode(argument, keep) for argument in arguments)]

    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, np.dtype):
        return call("dtype", value.name)
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return call("sizes", value.shape, tuple(value.flat))
        return call("array", keep(value), value.dtype, value.shape)
    if isinstance(value, bytes):
        return call("bytes", value.hex())
    if isinstance(value, dict | frozenset):
        return call("dict", *value.items()) if isinstance(value, dict) else call("frozenset", *sorted(value))
    if isinstance(value, Expr):
        return call("Expr", value.terms)
    if isinstance(value, Symbol):
        return call("Symbol", value.key, value.low, value.high, value.hint)
    if isinstance(value, Call):
        return call("Call", value.operation, value.a, value.b)
    if is_dataclass(value):
        return call(type(value).__name__, *(getattr(value, field.name) for field in fields(value)))
    assert isinstance(value, tuple), f"{type(value)} is not plain data"
    return call(type(value).__name__, *value)


def decode(value: Any, fetch: Callable[[str], bytes]) -> Any:
    if not isinstance(value, list):
        return value
    name, arguments = value[0], [decode(argument, fetch) for argument in value[1:]]
    if name == "array":
        return np.frombuffer(fetch(arguments[0]), arguments[1]).reshape(arguments[2])
    return _MAKERS[name](*arguments)

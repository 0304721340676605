"""Float32 tensors whose values have been rounded to 16 bits.

A rounding is a node like any other, so every reader sees the same value, whether that is stored or computed again.
Such tensors can be stored and multiplied in 16 bits without any further loss.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from onnxcl.graph.dtypes import ELEMENTS, FLOAT32, Data, Element
from onnxcl.graph.functions import FUNCTIONS
from onnxcl.graph.graph import in_order
from onnxcl.graph.primitives import Concat, Copy, Gather, Map, Marked, Primitive, Reduce, is_arithmetic
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Pad, View

Half: TypeAlias = Literal["fp16", "bf16"]
TYPE_NAMES: dict[Half, str] = {"fp16": "float16", "bf16": "bfloat16"}
ROUNDINGS: dict[Primitive, Half] = {Map(f"round_to_{name}"): half for half, name in TYPE_NAMES.items()}
STORAGE: dict[str, Element] = {half: ELEMENTS[name] for half, name in TYPE_NAMES.items()}


class RoundsCotangent(NamedTuple):
    """The tag of a value whose cotangent is rounded."""

    half: Half


def rounded(x: Tensor, half: Half) -> Tensor:
    return x.map(f"round_to_{TYPE_NAMES[half]}")


def picked(x: Tensor) -> Sequence[Tensor]:
    """The inputs whose elements `x` only moves, picks or negates. There are none if it computes."""
    if isinstance(x.op, Gather | Marked):
        return x.inputs[:1]
    if x.op == Map("where"):
        return x.inputs[1:]
    is_picking = isinstance(x.op, Map | Reduce) and not is_arithmetic(x.op)
    return x.inputs if is_picking or isinstance(x.op, View | Concat | Copy) else ()


def sources(xs: Iterable[Tensor]) -> list[Tensor]:
    """The nodes whose elements `xs` are made of."""
    return [x for x in in_order(xs, picked) if not picked(x)]


def common_half(*xs: Tensor) -> Half | None:
    """The type that holds every element of `xs`, if roundings have seen to that."""
    nodes = in_order(xs, picked)
    found = {ROUNDINGS.get(x.op) for x in nodes if x.value is None and not picked(x)}
    if len(found) != 1 or (half := found.pop()) is None:
        return None
    fills = [np.array(x.op.fill, FLOAT32) for x in nodes if isinstance(x.op, Pad)]
    known = [*fills, *(x.value for x in nodes if x.value is not None)]
    return half if all(x.dtype == FLOAT32 for x in xs) and all(_holds(half, x) for x in known) else None


def _holds(half: Half, values: Data) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(FUNCTIONS[f"round_to_{TYPE_NAMES[half]}"].numpy(values), values)

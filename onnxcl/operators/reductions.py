"""The Reduce operators, ArgMax and ArgMin."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnxcl.errors import ModelError
from onnxcl.graph.dims import same
from onnxcl.graph.dtypes import FLOAT64, INT32, INT64, is_float
from onnxcl.graph.primitives import Map
from onnxcl.graph.tensor import Tensor, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.registry import operator

Fold: TypeAlias = Callable[[Tensor, list[int]], Tensor]


def reduction(name: str) -> Callable[[Fold], Fold]:
    """Register `fold(x, axes)`, which keeps the axes and may widen the type, for every opset of a Reduce operator."""

    def register(fold: Fold) -> Fold:
        @operator(name)
        def lowering(
            x: Tensor,
            axes_input: Tensor | None = None,
            *,
            axes: Sequence[int] = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            chosen = sorted({x.axis(axis) for axis in (axes if axes_input is None else axes_input.ints())})
            if not chosen and not noop_with_empty_axes:
                chosen = list(range(x.rank))
            result = fold(x, chosen).cast(x.dtype)
            return result if keepdims else _without(result, chosen)

        return fold

    return register


@reduction("ReduceSum")
def reduce_sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdims=True)


@reduction("ReduceProd")
def reduce_prod(x: Tensor, axes: list[int]) -> Tensor:
    return x.reduce("mul", axes, keepdims=True)


@reduction("ReduceMax")
def reduce_max(x: Tensor, axes: list[int]) -> Tensor:
    return x.max(axes, keepdims=True)


@reduction("ReduceMin")
def reduce_min(x: Tensor, axes: list[int]) -> Tensor:
    return x.min(axes, keepdims=True)


@reduction("ReduceMean")
def reduce_mean(x: Tensor, axes: list[int]) -> Tensor:
    # The mean of 32-bit integers always fits their type, but their sum may not.
    narrow = not is_float(x.dtype) and x.dtype.itemsize < 8
    return (x.cast(INT64) if narrow else x).mean(axes, keepdims=True)


@reduction("ReduceL1")
def reduce_l1(x: Tensor, axes: list[int]) -> Tensor:
    return reduce_sum(abs(x), axes)


@reduction("ReduceSumSquare")
def reduce_sum_square(x: Tensor, axes: list[int]) -> Tensor:
    return reduce_sum(x.widen() * x.widen(), axes)


@reduction("ReduceL2")
def reduce_l2(x: Tensor, axes: list[int]) -> Tensor:
    return reduce_sum_square(_real(x), axes).map("sqrt")


@reduction("ReduceLogSum")
def reduce_log_sum(x: Tensor, axes: list[int]) -> Tensor:
    return reduce_sum(_real(x), axes).map("log")


@reduction("ReduceLogSumExp")
def reduce_log_sum_exp(x: Tensor, axes: list[int]) -> Tensor:
    x = _real(x)
    peak = reduce_max(x, axes)
    shift = where(abs(peak) < math.inf, peak, 0)  # infinity minus itself would be NaN
    return reduce_log_sum((x - shift).map("exp"), axes) + shift


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    found = position_of("max", x, x.axis(axis), last=bool(select_last_index)).cast(INT64)
    return found if keepdims else _without(found, [x.axis(axis)])


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    found = position_of("min", x, x.axis(axis), last=bool(select_last_index)).cast(INT64)
    return found if keepdims else _without(found, [x.axis(axis)])


def position_of(extreme: str, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Where the first or last "max" or "min" lies along `axis`, which stays. As in NumPy, a NaN beats any number."""
    if x.shape[axis] == 0:
        raise ModelError(f"axis {axis} of shape {x.shape} is empty, so it has no {extreme}imum")
    peak = x.reduce(extreme, axis, keepdims=True)
    if _is_bounded(extreme, x):  # reading its source again spares storing it
        _, source, bound = x.inputs
        hits = source.equal(peak) | ~(peak > bound if extreme == "max" else peak < bound)
    elif is_float(x.dtype):
        hits = x.equal(peak) | ~x.equal(x)
    else:
        hits = x.equal(peak)
    candidates = where(hits, positions(x, axis), 0 if last else x.shape[axis] - 1)
    return candidates.reduce("max" if last else "min", axis, keepdims=True)


def _is_bounded(extreme: str, x: Tensor) -> bool:
    """Whether `x` is `where(y > bound, y, bound)`, or its like for "min": TensorFlow's exports drop NaN in that way."""
    if x.op != Map("where") or x.inputs[0].op != Map("less"):
        return False
    condition, source, bound = x.inputs
    low, high = (bound, source) if extreme == "max" else (source, bound)
    return same(bound.size, 1) and condition.inputs[0] is low and condition.inputs[1] is high


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, … along `axis`, shaped to broadcast against `x`. They are int32 where that holds them."""
    size = x.shape[axis]
    return along(iota(size, INT32 if size < 2**31 else INT64), axis, x.rank)


def _real(x: Tensor) -> Tensor:
    return x.widen() if is_float(x.dtype) else x.cast(FLOAT64)


def _without(x: Tensor, axes: list[int]) -> Tensor:
    return x.reshape(size for axis, size in enumerate(x.shape) if axis not in axes)

"""Running sums and products along an axis."""

import math

from onnxcl.graph.algorithms import cumulative
from onnxcl.graph.dtypes import INT32
from onnxcl.graph.tensor import Tensor, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.checks import size_in
from onnxcl.operators.registry import operator

_BLOCK = 16  # elements whose running log-sum is computed directly


@operator("CumSum", since=11)
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running("add", x, axis, bool(exclusive), bool(reverse))


@operator("CumProd", since=26)
def cumulative_product(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running("mul", x, axis, bool(exclusive), bool(reverse))


@operator("LogCumSumExp", since=29)
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return _running_log_sum(x.widen().move_axis(axis, -1)).move_axis(-1, axis).cast(x.dtype)


def _running(function: str, x: Tensor, axis: Tensor, exclusive: bool, reverse: bool) -> Tensor:
    chosen = x.axis(int(size_in(axis, "axis")))
    if x.size == 0:
        return x
    result = cumulative(function, x.flip(chosen) if reverse else x, chosen, exclusive=exclusive)
    return result.flip(chosen) if reverse else result


def _running_log_sum(x: Tensor) -> Tensor:
    """Along the last axis. Each prefix is shifted by its own peak: one shift for all would lose the early ones."""
    *rows, length = x.shape
    if x.size == 0:
        return x
    if length <= _BLOCK:
        position = iota(length, INT32)
        terms = where(position <= along(position, 0, 2), x.reshape((*rows, 1, length)), -math.inf)
        peak = terms.max(-1, keepdims=True)
        return _above(peak, (terms - peak).map("exp").sum(-1, keepdims=True).map("log")).reshape(x.shape)
    padded = x.pad_to_multiple(-1, _BLOCK, -math.inf)
    count = padded.shape[-1] // _BLOCK
    within = _running_log_sum(padded.reshape((*rows, count, _BLOCK)))
    totals = _running_log_sum(within.slice(-1, _BLOCK - 1, 1).reshape((*rows, count)))
    earlier = totals.pad(-1, 1, -1, -math.inf).reshape((*rows, count, 1))
    joined = _above(within.maximum(earlier), (-abs(within - earlier)).map("exp").map("log1p"))
    return joined.reshape(padded.shape).slice(-1, 0, length)


def _above(peak: Tensor, excess: Tensor) -> Tensor:
    return where(abs(peak) < math.inf, peak + excess, peak)

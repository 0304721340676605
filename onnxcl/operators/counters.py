"""Deciding conditions that only compare counters and sizes, as those of TensorFlow's loops do.

tf2onnx compares integers as floats, which constant folding leaves alone when they are symbolic.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxcl.errors import UnsupportedError
from onnxcl.graph.dims import Dim, ceil_div
from onnxcl.graph.dtypes import FLOAT32, INT32, INT64
from onnxcl.graph.graph import in_order
from onnxcl.graph.node import as_dim
from onnxcl.graph.primitives import Cast, Constant, Map
from onnxcl.graph.recurrence import Iteration, loops_of
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.views import Reshape
from onnxcl.operators.checks import scalar

MOST_TURNS = 2**20  # of a loop in line, since a call keeps a list of every turn's launches
_EXACT = 2**24  # float32 holds every integer up to this
_DATA = "its condition depends on data"


def settled(condition: Tensor) -> Tensor:
    """A constant if `condition` only compares sizes; otherwise itself."""
    if condition.size == 1 and condition.op == Map("and"):
        a, b = map(settled, condition.inputs)
        return a & b if isinstance(a.op, Constant) and isinstance(b.op, Constant) else condition
    if condition.size == 1 and condition.op == Map("less"):
        low, high = map(_whole, condition.inputs)
        if low is not None and high is not None and -_EXACT < low < _EXACT:
            return constant(bool(low < high)).reshape(condition.shape)
    return condition


class Counters:
    """The states of a Loop, as one turn gets and gives them."""

    def __init__(self, initial: Sequence[Tensor], before: list[Tensor], after: list[Tensor]) -> None:
        self._states = dict(zip(before, zip(initial, after, strict=False), strict=True))

    def bounds(self, again: Tensor) -> list[Dim]:
        """Numbers of turns. The condition `again` ends the loop after the least of them."""
        if not _varies(again):
            return [] if scalar(again, "the condition").numpy() else [1]
        if isinstance(again.op, Reshape):
            return self.bounds(again.inputs[0])
        if again.op == Map("and"):
            return [bound for x in again.inputs for bound in self.bounds(x)]
        if again.op in (Map("less"), Map("less_equal")):
            (first, step), (end, drift) = map(self._compared, again.inputs)
            # Within this range a counter neither wraps nor rounds.
            if step > 0 and drift == 0 and -_EXACT < first < _EXACT - step * MOST_TURNS:
                return [ceil_div(max(end - first + int(again.op != Map("less")), 0), step) + 1]
        raise UnsupportedError(_DATA)

    def _compared(self, x: Tensor) -> tuple[Dim, int]:
        if x.op == Cast(FLOAT32):
            return self._progression(x.inputs[0])
        if x.dtype == FLOAT32 and x.size == 1 and _whole(x) is not None:
            return x.dims()[0], 0
        return self._progression(x)

    def _progression(self, x: Tensor) -> tuple[Dim, int]:
        """The value in the first turn, and what each turn adds."""
        if x.dtype in (INT32, INT64) and x.size == 1:
            if not _varies(x):
                return x.dims()[0], 0
            if isinstance(x.op, Iteration):
                return 0, 1
            if isinstance(x.op, Reshape) or x.op == Cast(INT64):
                return self._progression(x.inputs[0])
            if x.op == Map("add"):
                (a, a_step), (b, b_step) = map(self._progression, x.inputs)
                return a + b, a_step + b_step
            if x in self._states:
                first, following = self._states[x]
                if following is x:
                    return first.dims()[0], 0
                if following.op == Map("add") and x in following.inputs:
                    step = following.inputs[following.inputs[0] is x].value
                    if step is not None:
                        return first.dims()[0], int(step.item())
        raise UnsupportedError(_DATA)


def _whole(x: Tensor) -> Dim | None:
    """The one element of a float32 constant, if it is a size or a whole number."""
    if x.dtype != FLOAT32 or not isinstance(x.op, Constant) or not (x.value is None or x.value.item().is_integer()):
        return None
    return as_dim(x.op.value.item())


def _varies(x: Tensor) -> bool:
    return x in loops_of(in_order([x], lambda x: x.inputs))

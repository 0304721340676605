"""Deciding conditions that only compare counters and sizes, as those of TensorFlow's loops do.

tf2onnx compares integers as floats, which constant folding leaves alone when they are symbolic.
"""

from collections.abc import Sequence

from onnxcl.errors import UnsupportedError
from onnxcl.graph.dims import Dim, ceil_div
from onnxcl.graph.dtypes import FLOAT32, INT32, INT64
from onnxcl.graph.graph import is_in_loop
from onnxcl.graph.node import as_dim
from onnxcl.graph.primitives import Cast, Constant, Map
from onnxcl.graph.recurrence import Iteration
from onnxcl.graph.tensor import Tensor, constant
from onnxcl.graph.views import Reshape
from onnxcl.operators.checks import scalar

MOST_ITERATIONS = 2**20  # of an inlined loop, since a call keeps a list of the launches of every iteration
_EXACT = 2**24  # float32 holds every integer up to this
_DATA = "its condition depends on data"


def folded_condition(condition: Tensor) -> Tensor:
    """A constant if `condition` only compares sizes; otherwise itself."""
    if condition.size == 1 and condition.op == Map("and"):
        a, b = map(folded_condition, condition.inputs)
        return a & b if isinstance(a.op, Constant) and isinstance(b.op, Constant) else condition
    if condition.size == 1 and condition.op == Map("less"):
        low, high = map(_whole, condition.inputs)
        if low is not None and high is not None and -_EXACT < low < _EXACT:
            return constant(bool(low < high)).reshape(condition.shape)
    return condition


class Counters:
    """Finds a Loop's trip count, from its states `before` and `after` one iteration."""

    def __init__(self, initial: Sequence[Tensor], before: list[Tensor], after: list[Tensor]) -> None:
        self._states = dict(zip(before, zip(initial, after, strict=False), strict=True))

    def bounds(self, again: Tensor) -> list[Dim]:
        """Trip counts, after the least of which the condition `again` ends the loop."""
        if not is_in_loop(again):
            return [] if scalar(again, "the condition").numpy() else [1]
        if isinstance(again.op, Reshape):
            return self.bounds(again.inputs[0])
        if again.op == Map("and"):
            return [bound for x in again.inputs for bound in self.bounds(x)]
        if again.op in (Map("less"), Map("less_equal")):
            (first, step), (end, drift) = map(self._compared, again.inputs)
            # Within this range a counter neither wraps nor rounds.
            if step > 0 and drift == 0 and -_EXACT < first < _EXACT - step * MOST_ITERATIONS:
                stop = end if again.op == Map("less") else end + 1
                return [ceil_div(max(stop - first, 0), step) + 1]
        raise UnsupportedError(_DATA)

    def _compared(self, x: Tensor) -> tuple[Dim, int]:
        if x.op == Cast(FLOAT32):
            return self._progression(x.inputs[0])
        if x.dtype == FLOAT32 and x.size == 1 and _whole(x) is not None:
            return x.dims()[0], 0
        return self._progression(x)

    def _progression(self, x: Tensor) -> tuple[Dim, int]:
        """The value in the first iteration, and what each iteration adds."""
        if x.dtype in (INT32, INT64) and x.size == 1:
            if not is_in_loop(x):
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
                    left, right = following.inputs
                    step = right.value if left is x else left.value
                    if step is not None:
                        return first.dims()[0], int(step.item())
        raise UnsupportedError(_DATA)


def _whole(x: Tensor) -> Dim | None:
    """The one element of a float32 constant, if it is a size or a whole number."""
    if x.dtype != FLOAT32 or not isinstance(x.op, Constant):
        return None
    return as_dim(x.op.value.item()) if x.value is None or x.value.item().is_integer() else None

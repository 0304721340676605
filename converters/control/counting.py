"""What can be proven about a loop's counters: how they move, and how many turns they allow."""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnxcl.converters.control.calls import Call
from onnxcl.converters.control.functions import Loop, origin
from onnxcl.converters.control.subgraphs import Item
from onnxcl.converters.handlers.values import Value

# The sign that a step must have to bring the left side towards the right, and whether it may reach it.
_COMPARISONS = {"Less": (1, False), "LessEqual": (1, True), "Greater": (-1, False), "GreaterEqual": (-1, True)}


class Counting:
    def __init__(self, caller: Call, loop: Loop, initial: Mapping[int, Item]) -> None:
        self._caller, self._loop, self._initial = caller, loop, initial
        fixed = {n: x for n, x in initial.items() if n in loop.invariants}
        self.known = caller.call(loop.body, caller.graph, fixed).known  # of the body's tensors, in every turn
        self.steps = {n: step for n in initial if (step := self._step(n))}
        self._entry = caller.call(loop.condition, caller.graph, initial)
        self._limits: list[Any] = []  # the caller's tensors whose least is the number of turns; None for any other
        self.turns = self._turns()  # unless the loop may end for another reason

    def is_turn(self, tensor: Any) -> bool:
        """Whether this tensor of the body is the number of the turn."""
        position = self._loop.body.position(tensor)
        return position is not None and self._counts_turns(position)

    def covers(self, position: int) -> bool:
        """Whether the list that enters at this position has just one element for each turn."""
        if self.turns is None:
            return False
        if (turns := self.turns.known) is not None:
            return is_constant(self._initial[position].length.known, [max(int(turns), 0)])
        source = origin(self._loop.operation.inputs[position]).op
        return all(limit is not None and self._is_length(limit, source) for limit in self._limits)

    def _counts_turns(self, position: int) -> bool:
        return self.steps.get(position) == 1 and is_constant(self._initial[position].known, 0)

    def _step(self, position: int) -> int | None:
        body = self._loop.body
        advance = origin(body.outputs[position]).op
        if advance.type in ("Add", "AddV2", "Sub") and body.inputs[position].dtype.name in ("int32", "int64"):
            a, b = advance.inputs
            for counter, step in [(a, b)] if advance.type == "Sub" else [(a, b), (b, a)]:
                known = self.known(step) if body.position(counter) == position else None
                if known is not None and not known.ndim and self._loop.shapes[position] == []:
                    return -int(known) if advance.type == "Sub" else int(known)
        return None

    def _turns(self) -> Value | None:
        counts = {}
        for test in _conjuncts(self._loop.condition.outputs[0]):
            if origin(test).op.type == "Const" and is_constant(self._entry.known(test), True):
                continue
            if (found := self._count(test.op)) is None:
                return None
            count, limit = found
            counts[test.name if limit is None else limit.name] = count
            self._limits.append(limit)
        return reduce(_least, counts.values()) if counts else None

    def _count(self, test: Any) -> tuple[Value, Any] | None:
        """The turns that one comparison allows, and the caller's tensor that is that number, if there is one."""
        if test.type not in _COMPARISONS:
            return None
        condition, (sign, may_reach) = self._loop.condition, _COMPARISONS[test.type]
        for (counter, limit), direction in ((test.inputs, sign), (test.inputs[::-1], -sign)):
            position = condition.position(counter)
            if position is None or self.steps.get(position, 0) * direction <= 0 or not self._is_fixed(limit):
                continue
            first, last = self._initial[position].cast(np.int64), self._entry.values([limit])[0].cast(np.int64)
            if self._counts_turns(position) and not may_reach:
                given = condition.position(limit)
                return last, None if given is None else origin(self._loop.operation.inputs[given])
            stride = abs(self.steps[position])
            distance = last - first if direction > 0 else first - last
            return (distance + (stride - 1 + may_reach)).at_least(0) / stride, None
        return None

    def _is_fixed(self, tensor: Any) -> bool:
        condition = self._loop.condition
        has_state = any(operation.op_def.is_stateful for operation, _ in condition.steps([tensor]))
        return tensor.shape == [] and not has_state and condition.reads([tensor]) <= self._loop.invariants

    def _is_length(self, number: Any, source: Any) -> bool:
        """Of the list that the operation `source` makes."""
        if source.type == "TensorListReserve":
            return origin(source.inputs[1]) is number
        if source.type != "TensorListFromTensor" or number.op.type != "StridedSlice":
            return False
        shape, begin, _, _ = map(origin, number.op.inputs)
        takes_first = is_constant(self._caller.known(begin), [0]) and number.op.get_attr("shrink_axis_mask") == 1
        return takes_first and shape.op.type == "Shape" and _upright(shape.op.inputs[0]) is _upright(source.inputs[0])


def is_constant(known: NDArray[Any] | None, contents: ArrayLike) -> bool:
    return known is not None and np.array_equal(known, contents)


def _conjuncts(tensor: Any) -> Iterator[Any]:
    tensor = origin(tensor)
    if tensor.op.type == "LogicalAnd":
        for side in tensor.op.inputs:
            yield from _conjuncts(side)
    else:
        yield tensor


def _least(a: Value, b: Value) -> Value:
    if (x := a.known) is None or (y := b.known) is None:
        return a.apply("Min", b)
    return a if x < y else b


def _upright(tensor: Any) -> Any:
    while tensor.op.type in ("Identity", "ReverseV2"):
        tensor = tensor.op.inputs[0]
    return tensor

"""If, Scan and Loop where no turn needs the host. What is unsupported here is driven by the host instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcl.errors import InputError, ModelError, UnsupportedError
from onnxcl.graph.algorithms import scan
from onnxcl.graph.dims import Dim, smaller
from onnxcl.graph.dtypes import INT32, INT64
from onnxcl.graph.graph import in_order
from onnxcl.graph.primitives import Cast, Constant, Map
from onnxcl.graph.recurrence import Turn, loops_of
from onnxcl.graph.tensor import Tensor, constant, full
from onnxcl.graph.views import Reshape
from onnxcl.operators.checks import scalar
from onnxcl.operators.registry import Subgraph, operator

_MOST_TURNS = 2**20  # a call keeps a list of every turn's launches
Step = Callable[[Tensor, list[Tensor]], list[Tensor]]  # from the turn and the states to new states, then outputs


@operator("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    if not isinstance(condition.op, Constant):
        raise UnsupportedError("its condition depends on data")
    return then_branch() if scalar(condition, "the condition").numpy() else else_branch()


@operator("Scan", since=9)
def scan_(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    count = count_states(len(inputs), num_scan_inputs)
    layouts = scan_layouts(num_scan_inputs, scan_input_axes, scan_input_directions)
    lines = [_directed(x.move_axis(axis, 0), back) for x, (axis, back) in zip(inputs[count:], layouts, strict=True)]
    turns = common_length([x.shape[0] for x in lines])

    def step(turn: Tensor, states: list[Tensor]) -> list[Tensor]:
        return body(*states, *(x.gather(0, turn) if turns != 0 else full(x.shape[1:], 0, x.dtype) for x in lines))

    states = list(inputs[:count])
    results = _repeat(step, states, _trace(step, states)[1], turns)
    layouts = scan_layouts(len(results) - count, scan_output_axes, scan_output_directions)
    stacks = (_directed(x, back).move_axis(0, axis) for x, (axis, back) in zip(results[count:], layouts, strict=True))
    return [*results[:count], *stacks]


@operator("Loop")
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Subgraph
) -> list[Tensor]:
    going = constant(True) if condition is None else full(condition.shape, True, bool)

    def step(turn: Tensor, states: list[Tensor]) -> list[Tensor]:
        """With the condition last."""
        again, *results = body(turn.cast(INT64), going, *states)
        return [*results, again]

    before, (*after, again) = _trace(step, list(initial))
    bounds = _Counters(initial, before, after).bounds(again)
    if limit is not None:
        bounds.append(max(scalar(limit, "the trip count").dims()[0], 0))
    if condition is not None and not scalar(condition, "the condition").numpy():
        bounds = [0]
    turns: Dim = _MOST_TURNS + 1
    for bound in bounds:
        turns = smaller(turns, bound)
    if turns > _MOST_TURNS:
        raise UnsupportedError("its number of turns is not known on entry")
    return _repeat(lambda turn, states: step(turn, states)[:-1], list(initial), after, turns)


def count_states(inputs: int, scanned: int) -> int:
    if not 0 < scanned <= inputs:
        raise ModelError(f"it cannot scan {scanned} of its {inputs} inputs")
    return inputs - scanned


def scan_layouts(count: int, axes: Sequence[int], directions: Sequence[int]) -> list[tuple[int, bool]]:
    """For each of Scan's scanned inputs or outputs: its axis, and whether it runs backwards."""
    if len(axes) not in (0, count) or len(directions) not in (0, count) or not set(directions) <= {0, 1}:
        raise ModelError(f"axes {list(axes)} and directions {list(directions)} do not fit {count} scanned value(s)")
    return list(zip(axes or [0] * count, map(bool, directions or [0] * count), strict=True))


def common_length(lengths: Sequence[Dim]) -> Dim:
    if any(length != lengths[0] for length in lengths):
        raise ModelError(f"its inputs must be equally long, but have lengths {list(lengths)}")
    return lengths[0]


def _directed(x: Tensor, backwards: bool) -> Tensor:
    return x.slice(0, x.shape[0] - 1, x.shape[0], -1) if backwards and x.shape[0] != 0 else x


def _trace(step: Step, initial: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """What one turn gets and gives, in a loop that is thrown away."""
    traced: list[list[Tensor]] = []

    def record(turn: Tensor, states: list[Tensor]) -> list[Tensor]:
        traced.extend([states[:-1], step(turn, states[:-1])])
        return states

    try:
        scan(record, [*initial, constant(0)], 2)  # one more state, as a loop without any is skipped
    except (ModelError, InputError) as error:
        raise UnsupportedError(f"its body fails, but may never run: {error}") from None
    before, after = traced
    if [x.spec for x in after[: len(before)]] != [x.spec for x in before]:
        raise UnsupportedError("its states change their shapes")
    return before, after


def _repeat(step: Step, initial: list[Tensor], traced: list[Tensor], turns: Dim) -> list[Tensor]:
    blanks = [full(x.shape, 0, x.dtype) for x in traced[len(initial) :]]
    kept = range(len(initial), len(traced))
    results = scan(lambda turn, values: step(turn, values[: len(initial)]), [*initial, *blanks], turns, kept)
    loops_of(in_order(results, lambda x: x.inputs))  # which refuses a loop inside this one
    return results


class _Counters:
    """Finds when a Loop's condition turns false, if it only compares counters. TensorFlow's loops are like that."""

    def __init__(self, initial: Sequence[Tensor], before: list[Tensor], after: list[Tensor]) -> None:
        self._states = dict(zip(before, zip(initial, after, strict=False), strict=True))

    def bounds(self, again: Tensor) -> list[Dim]:
        """Numbers of turns, of which the least is made."""
        if not self._varies(again):
            return [] if scalar(again, "the condition").numpy() else [1]
        if isinstance(again.op, Reshape):
            return self.bounds(again.inputs[0])
        if again.op == Map("and"):
            return [bound for x in again.inputs for bound in self.bounds(x)]
        if again.op in (Map("less"), Map("less_equal")):
            (first, step), (end, drift) = map(self._progression, again.inputs)
            if step > 0 and drift == 0:
                return [(max(end - first + int(again.op != Map("less")), 0) + step - 1) // step + 1]
        raise UnsupportedError("its condition depends on data")

    def _progression(self, x: Tensor) -> tuple[Dim, int]:
        """The value in the first turn, and what each turn adds."""
        if x.dtype in (INT32, INT64) and x.size == 1:
            if not self._varies(x):
                return x.dims()[0], 0
            if isinstance(x.op, Turn):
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
        raise UnsupportedError("its condition depends on data")

    def _varies(self, x: Tensor) -> bool:
        return x in loops_of(in_order([x], lambda x: x.inputs))

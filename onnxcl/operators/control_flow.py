"""If, Scan and Loop where no iteration needs the host. What is unsupported here is driven by the host instead."""

from collections.abc import Callable, Sequence
from functools import reduce

from onnxcl.errors import InputError, ModelError, UnsupportedError
from onnxcl.graph.algorithms import scan
from onnxcl.graph.dims import Dim, smaller
from onnxcl.graph.dtypes import INT64
from onnxcl.graph.graph import ancestors
from onnxcl.graph.primitives import Constant
from onnxcl.graph.recurrence import loops_of
from onnxcl.graph.tensor import Tensor, constant, full
from onnxcl.operators.checks import scalar
from onnxcl.operators.registry import Subgraph, operator
from onnxcl.operators.trip_counts import MOST_ITERATIONS, Counters, folded_condition

# From the iteration and the states to the new states, followed by the outputs.
LoopBody = Callable[[Tensor, list[Tensor]], list[Tensor]]


@operator("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    condition = folded_condition(condition)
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
    iterations = common_length([x.shape[0] for x in lines])

    def step(iteration: Tensor, states: list[Tensor]) -> list[Tensor]:
        slices = [x.gather(0, iteration) if iterations != 0 else full(x.shape[1:], 0, x.dtype) for x in lines]
        return body(*states, *slices)

    states = list(inputs[:count])
    results = _repeat(step, states, *_trace(step, states), iterations)
    layouts = scan_layouts(len(results) - count, scan_output_axes, scan_output_directions)
    stacks = (_directed(x, back).move_axis(0, axis) for x, (axis, back) in zip(results[count:], layouts, strict=True))
    return [*results[:count], *stacks]


@operator("Loop")
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Subgraph
) -> list[Tensor]:
    going = constant(True) if condition is None else full(condition.shape, True, bool)

    def step(iteration: Tensor, states: list[Tensor]) -> list[Tensor]:
        """The body's results, with the condition moved to the end."""
        again, *results = body(iteration.cast(INT64), going, *states)
        return [*results, again]

    before, (*after, again) = _trace(step, list(initial))
    bounds = Counters(initial, before, after).bounds(again)
    if limit is not None:
        bounds.append(max(scalar(limit, "the trip count").dims()[0], 0))
    if condition is not None and not scalar(folded_condition(condition), "the condition").numpy():
        bounds = [0]
    iterations = reduce(smaller, [MOST_ITERATIONS + 1, *bounds])
    if iterations > MOST_ITERATIONS:
        raise UnsupportedError("its number of iterations is not known on entry")
    return _repeat(lambda iteration, states: step(iteration, states)[:-1], list(initial), before, after, iterations)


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
    return x.flip(0) if backwards else x


def _trace(step: LoopBody, initial: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The states that one iteration gets, and its results, traced in a loop that is thrown away."""
    traced: list[list[Tensor]] = []

    def record(iteration: Tensor, states: list[Tensor]) -> list[Tensor]:
        traced.extend([states[:-1], step(iteration, states[:-1])])
        return states

    try:
        scan(record, [*initial, constant(0)], 2)  # one more state, as a loop without any is skipped
    except (ModelError, InputError) as error:
        raise UnsupportedError(f"its body fails, but may never run: {error}") from None
    before, after = traced
    if [x.spec for x in after[: len(before)]] != [x.spec for x in before]:
        raise UnsupportedError("its states change their shapes")
    return before, after


def _repeat(
    step: LoopBody, initial: list[Tensor], before: list[Tensor], after: list[Tensor], iterations: Dim
) -> list[Tensor]:
    """The loop itself. A state that never changes is not carried: TensorFlow passes weights that way."""
    changing = [n for n, x in enumerate(before) if after[n] is not x]
    carried = [*changing, *range(len(initial), len(after))]
    first = [*initial, *(full(x.shape, 0, x.dtype) for x in after[len(initial) :])]

    def placed(values: list[Tensor]) -> list[Tensor]:
        """All the states and outputs, given the `values` of the carried ones."""
        updated = dict(zip(carried, values, strict=True))
        return [updated.get(n, x) for n, x in enumerate(first)]

    def advance(iteration: Tensor, values: list[Tensor]) -> list[Tensor]:
        results = step(iteration, placed(values)[: len(initial)])
        return [results[n] for n in carried]

    results = scan(advance, [first[n] for n in carried], iterations, keep=range(len(changing), len(carried)))
    loops_of(ancestors(results))  # which refuses a loop inside this one
    return placed(results)

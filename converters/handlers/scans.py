"""Running results along an axis, and ONNX's Scan for formulas."""

from collections.abc import Callable, Sequence

import numpy as np
from tf2onnx import utils

from onnxcl.converters.handlers.joining import sizes_around
from onnxcl.converters.handlers.values import Value, concatenate, translates


def scan(
    step: Callable[..., list[Value]],
    states: Sequence[Value],
    sequences: Sequence[Value],
    captured: Sequence[Value] = (),
    *,
    reverse: int = 0,
) -> list[Value]:
    """Call `step(*states, *rows, *captured)` for the rows of `sequences`, of which onnxruntime needs at least one.

    It returns the next states and then any further results. The results are the last states, and then those further
    ones, stacked. An operation goes into the graph of its first operand, so a value from outside can be a later operand
    as it is, but must be `captured` to be the first.
    """
    graph, scope = states[0].graph, states[0].scope
    body = graph.create_new_graph_with_same_config()
    body.parent_graph = graph

    def parameter(x: Value, dropped_axes: int) -> Value:
        name, sizes = utils.make_name(f"{scope}/parameter"), graph.get_shape(x.name)
        body.add_graph_input(name, graph.get_dtype(x.name), None if sizes is None else sizes[dropped_axes:])
        return Value(body, name, scope)

    parameters = [*(parameter(x, 0) for x in states), *(parameter(x, 1) for x in sequences)]
    results = step(*parameters, *(Value(body, x.name, scope) for x in captured))
    body.outputs = [x.apply("Identity").name for x in results]
    stacked = [body.get_shape(x.name) for x in results[len(states) :]]
    directions = {"scan_input_directions": [1] * len(sequences), "scan_output_directions": [1] * len(stacked)}
    node = graph.make_node(
        "Scan",
        [x.name for x in (*states, *sequences)],
        {"num_scan_inputs": len(sequences), **(directions if reverse else {})},
        output_count=len(results),
        op_name_scope=scope,
        shapes=[*(graph.get_shape(x.name) for x in states), *(None if x is None else [-1, *x] for x in stacked)],
        dtypes=[body.get_dtype(x.name) for x in results],
        branches={"body": body},
    )
    return [Value(graph, name, scope) for name in node.output]


@translates("Cumprod")
def cumulative_product(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(lambda product, factor: product * factor, 1, x, axis, exclusive, reverse)


@translates("CumulativeLogsumexp")
def cumulative_log_sum_exp(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(log_add_exp, -np.inf, x, axis, exclusive, reverse)


def log_add_exp(a: Value, b: Value) -> Value:
    high, low = (a > b).where(a, b), (a > b).where(b, a)
    is_defined = ~(a.equal(b) & abs(a).equal(np.inf))  # infinity minus itself would be NaN
    power = is_defined.where(low - high, -np.inf).apply("Exp")
    # The second term restores what rounding took from a small power.
    return high + ((power + 1).apply("Log") - (power + 1 - 1 - power) / (power + 1))


def _running(
    combine: Callable[[Value, Value], Value], neutral: float, x: Value, axis: Value, exclusive: int, reverse: int
) -> Value:
    """One element after another, as in TensorFlow: in any other order a product could overflow before it meets a 0."""
    around = sizes_around(x, axis)
    sequences = around.fold(x.widened()).transpose(1, 0, 2)
    start = sequences.sizes(1).full(neutral, sequences.dtype)
    blank = start.unsqueeze(0)
    padded = concatenate([sequences, blank] if reverse else [blank, sequences])
    _, results = scan(lambda total, row: [combine(total, row)] * 2, [start], [padded], reverse=reverse)
    first = x.vector(1 if exclusive == reverse else 0)
    return around.unfold(results.part(first, first + sequences.size(0)).transpose(1, 0, 2)).cast(x.dtype)

"""Running results along an axis, and ONNX's Scan for formulas."""

from collections.abc import Callable, Sequence

import numpy as np
from tf2onnx import utils

from onnxcl.converters.handlers.joining import _around
from onnxcl.converters.handlers.reductions import for_sums
from onnxcl.converters.handlers.values import Value, translates


def scan(
    step: Callable[..., Value], state: Value, lines: Sequence[Value], context: Sequence[Value] = (), *, reverse: int = 0
) -> tuple[Value, Value]:
    """Repeat `state = step(state, *rows, *context)` for the rows of `lines`, of which onnxruntime needs at least one.

    Returns the last state, and the state after each row. `step` must use no other values than those it is given.
    """
    graph, scope = state.graph, state.scope
    body = graph.create_new_graph_with_same_config()
    body.parent_graph = graph
    shape = graph.get_shape(state.name)

    def parameter(x: Value, dropped_axes: int) -> Value:
        name, sizes = utils.make_name(f"{scope}/parameter"), graph.get_shape(x.name)
        body.add_graph_input(name, graph.get_dtype(x.name), sizes and sizes[dropped_axes:])
        return Value(body, name, scope)

    parameters = [parameter(state, 0), *(parameter(line, 1) for line in lines)]
    after = step(*parameters, *(Value(body, x.name, scope) for x in context))
    body.outputs = [after.apply("Identity").name for _ in range(2)]
    for name in body.outputs:
        body.set_shape(name, shape)
    node = graph.make_node(
        "Scan",
        [x.name for x in (state, *lines)],
        {
            "num_scan_inputs": len(lines),
            "scan_input_directions": [reverse] * len(lines),
            "scan_output_directions": [reverse],
        },
        output_count=2,
        op_name_scope=scope,
        shapes=[shape, None if shape is None else [-1, *shape]],
        dtypes=[graph.get_dtype(state.name)] * 2,
        branches={"body": body},
    )
    return Value(graph, node.output[0], scope), Value(graph, node.output[1], scope)


@translates("Cumprod")
def cumulative_product(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(lambda product, factor: product * factor, 1, x, axis, exclusive, reverse)


@translates("CumulativeLogsumexp")
def cumulative_log_sum_exp(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return _running(_log_add_exp, -np.inf, x, axis, exclusive, reverse)


def _log_add_exp(a: Value, b: Value) -> Value:
    high, low = (a > b).where(a, b), (a > b).where(b, a)
    is_defined = ~(a.equal(b) & abs(a).equal(np.inf))  # infinity minus itself would be NaN
    power = is_defined.where(low - high, -np.inf).apply("Exp")
    # The second term restores what rounding took from a small power.
    return high + ((power + 1).apply("Log") - (power + 1 - 1 - power) / (power + 1))


def _running(
    combine: Callable[[Value, Value], Value], neutral: float, x: Value, axis: Value, exclusive: int, reverse: int
) -> Value:
    """One element after another, as in TensorFlow: in any other order a product could overflow before it meets a 0."""
    around = _around(x, axis)
    lines = around.fold(for_sums(x)).transpose(1, 0, 2)
    start = lines.constant(neutral, lines.dtype).apply("Expand", lines.sizes(1))
    blank = start.apply("Unsqueeze", [0])
    padded = lines.apply("Concat", blank, axis=0) if reverse else blank.apply("Concat", lines, axis=0)
    _, results = scan(combine, start, [padded], reverse=reverse)
    first = x.vector(0 if exclusive != reverse else 1)
    return around.unfold(results.part(first, first + lines.sizes(0, 1)).transpose(1, 0, 2)).cast(x.dtype)

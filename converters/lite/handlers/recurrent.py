"""TensorFlow Lite's fused recurrent layers. Each returns its results, and then the new value of each state.

They are computed in floats. Where the file is quantised, the state is rounded and saturates as the interpreter's does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import helper
from tf2onnx import utils

from onnxcl.converters.handlers.values import Value, translates

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "RELU": lambda x: x.apply("Relu"),
    "RELU6": lambda x: x.apply("Clip", 0, 6),
    "RELU_N1_TO_1": lambda x: x.apply("Clip", -1, 1),
    "SIGN_BIT": lambda x: ((x < 0) | (1 / x < 0)).cast(x.dtype),  # a zero's sign shows in its reciprocal
    "TANH": lambda x: x.apply("Tanh"),
}
_GATE_LIMIT = 8  # the integer LSTM's gates have three bits before the point


@dataclass(frozen=True)
class _Grid:
    """The values that a state can hold: any, if it has no scale."""

    scale: float = 0
    low: float = 0
    high: float = 0

    def fit(self, x: Value) -> Value:
        if not self.scale:
            return x
        return ((x / self.scale).apply("Round") * self.scale).apply("Clip", self.low, self.high)


@dataclass(frozen=True)
class _Lstm:
    """One direction. A list holds a tensor for each gate: input, forget, cell and output."""

    weights: Sequence[Value]
    recurrent: Sequence[Value]  # matrices, or their diagonals
    peepholes: Sequence[Value]  # the cell has none
    biases: Sequence[Value]
    projection: Sequence[Value]  # weights and a bias, as far as it has them
    norms: Sequence[Value]
    activation: str
    cell_clip: float
    projection_clip: float
    h_grid: _Grid = _Grid()
    c_grid: _Grid = _Grid()

    @classmethod
    def of(
        cls, operands: Sequence[Value], norms: Sequence[Value], activation: str, clips: tuple[float, float]
    ) -> "_Lstm":
        if activation == "NONE":
            raise ValueError("it has no activation, and the interpreter then computes with uninitialised memory")
        projection = _given(operands[15:17]) if operands[15].name else []
        gates = (_coupled(operands[start:end], -1) for start, end in ((0, 4), (4, 8), (8, 11), (11, 15)))
        weights, recurrent, peepholes, biases = gates
        return cls(weights, recurrent, peepholes, biases, projection, _coupled(norms, 1), activation, *clips)

    def run(self, x: Value, h: Value, c: Value, *, backwards: bool = False) -> list[Value]:
        """Every step's output, and the last h and c. Time comes first."""
        h = h.reshape(x.sizes(1, 2), (self.projection or self.biases)[0].sizes(0, 1))
        c = c.reshape(x.sizes(1, 2), self.biases[0].sizes())
        if self._fits_onnx(x, c):
            return self._run_onnx(x, h, c, backwards)
        driven = x.apply("MatMul", _joined(self.weights).transpose(1, 0))
        if not self.norms:
            driven = self._saturated(driven + _joined(self.biases))
        square = [x if x.rank == 2 else x * x.constant(np.eye(x.shape[0] or 0), x.dtype) for x in self.recurrent]
        return _scan(self._step, driven, [h, c], _joined(square).transpose(1, 0), backwards)

    def _fits_onnx(self, x: Value, c: Value) -> bool:
        """ONNX cannot clip the cell, but that grows by at most 1 a step."""
        steps, start = x.shape[0], c.known
        is_bounded = steps is not None and start is not None and steps + np.abs(start).max() <= self.cell_clip
        is_plain = not (self.norms or self.projection or self.c_grid.scale) and self.activation == "TANH"
        return is_plain and all(x.rank == 2 for x in self.recurrent) and (self.cell_clip <= 0 or is_bounded)

    def _run_onnx(self, x: Value, h: Value, c: Value, backwards: bool) -> list[Value]:
        def stacked(gates: Sequence[Value]) -> Value:
            """ONNX has the output gate second."""
            return _joined([gates[0], gates[-1], *gates[1:-1]]).apply("Unsqueeze", [0])

        biases = stacked(self.biases).apply("Pad", x.vector(0, 0, 0, self.biases[0].sizes() * 4))
        y, *last = x.several(
            3,
            "LSTM",
            *(stacked(self.weights), stacked(self.recurrent), biases, None),
            *(state.apply("Unsqueeze", [0]) for state in (h, c)),
            *([stacked(self.peepholes)] if self.peepholes else []),
            direction="reverse" if backwards else "forward",
            hidden_size=self.biases[0].shape[0],
        )
        return [y.apply("Squeeze", [1]), *(state.apply("Squeeze", [0]) for state in last)]

    def _step(self, total: Value, h: Value, c: Value) -> list[Value]:
        totals = total.several(4, "Split", axis=1, num_outputs=4)
        activation = _ACTIVATIONS["TANH" if self.c_grid.scale else self.activation]

        def gate(number: int, seen: Value | None = None) -> Value:
            total = totals[number]
            if self.peepholes and seen is not None:
                total += seen * self.peepholes[min(number, 2)]
            if self.norms:
                return total.apply("LayerNormalization", self.norms[number], self.biases[number], epsilon=1e-8)
            return self._saturated(total)

        c = gate(1, c).apply("Sigmoid") * c + gate(0, c).apply("Sigmoid") * activation(gate(2))
        c = _clipped(self.c_grid.fit(c), self.cell_clip)
        h = gate(3, c).apply("Sigmoid") * activation(c)
        if self.projection:
            h = _clipped(h.apply("Gemm", *self.projection, transB=1), self.projection_clip)
        return [self.h_grid.fit(h), c]

    def _saturated(self, total: Value) -> Value:
        return _clipped(total, _GATE_LIMIT) if self.c_grid.scale else total


@translates("TFL_LSTM", "TFL_UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    x: Value,
    *operands: Value,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    operand_scales: Sequence[float],
    operand_lows: Sequence[float],
    operand_highs: Sequence[float],
    time_major: int = 1,
    kernel_type: str = "FULL",
) -> list[Value]:
    if kernel_type != "FULL":
        raise ValueError("its kernel is the BASIC one of the first converters")
    h, c = operands[17:19]
    h_grid, c_grid = list(map(_Grid, operand_scales, operand_lows, operand_highs))[18:20]
    layer = _Lstm.of(operands, operands[19:], fused_activation_function, (cell_clip, proj_clip))
    y, *last = replace(layer, h_grid=h_grid, c_grid=c_grid).run(_time_first(x, time_major), h, c)
    return [_like_input(y, x, time_major), *_shaped_like(last, [h, c])]


@translates("TFL_BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(
    x: Value,
    *operands: Value,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: int,
    time_major: int,
) -> list[Value]:
    states, other = operands[34:38], _given(operands[38:39])
    outputs, last = [], []
    for side in range(2):
        layer = _Lstm.of(operands[17 * side :], [], fused_activation_function, (cell_clip, proj_clip))
        data, weights = _inputs(x, other, layer.weights, _coupled(operands[39 + 4 * side :][:4], -1), side)
        h, c = states[2 * side :][:2]
        y, *own = replace(layer, weights=weights).run(_time_first(data, time_major), h, c, backwards=bool(side))
        outputs.append(_like_input(y, x, time_major))
        last += own
    return [*([_joined(outputs, -1)] if merge_outputs else outputs), *_shaped_like(last, states)]


@translates("TFL_RNN", "TFL_UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    x: Value,
    weights: Value,
    recurrent: Value,
    bias: Value,
    h: Value,
    *,
    fused_activation_function: str,
    time_major: int = 1,
    backwards: bool = False,
) -> list[Value]:
    def step(total: Value, _: Value) -> list[Value]:
        return [_ACTIVATIONS[fused_activation_function](total)]

    driven = _time_first(x, time_major).apply("MatMul", weights.transpose(1, 0)) + bias
    y, last = _scan(step, driven, [h], recurrent.transpose(1, 0), backwards)
    return [_like_input(y, x, time_major), last]


@translates("TFL_BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(
    x: Value, *operands: Value, fused_activation_function: str, merge_outputs: int, time_major: int
) -> list[Value]:
    options: dict[str, Any] = {"fused_activation_function": fused_activation_function, "time_major": time_major}
    # With the batch first, the interpreter reads a second input only if that has weights.
    other = _given(operands[8:9]) if time_major or _given(operands[9:]) else []
    outputs, last = [], []
    for side in range(2):
        weights, *rest = operands[4 * side :][:4]
        data, (weights,) = _inputs(x, other, [weights], _given(operands[9 + side :][:1]), side)
        y, h = rnn(data, weights, *rest, backwards=bool(side), **options)
        outputs.append(y)
        last.append(h)
    return [*([_joined(outputs, -1)] if merge_outputs else outputs), *last]


@translates("TFL_SVDF")
def svdf(
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value,
    state: Value,
    *,
    rank: int,
    fused_activation_function: str,
    operand_scales: Sequence[float],
    operand_lows: Sequence[float],
    operand_highs: Sequence[float],
) -> list[Value]:
    """The state holds each filter's latest features, the oldest first. The integer kernel has no activation."""
    grid = _Grid(operand_scales[4], operand_lows[4], operand_highs[4])
    newest = grid.fit(x.apply("Gemm", feature_weights, transB=1)).apply("Unsqueeze", [2])
    older = state.reshape(x.sizes(0, 1), time_weights.sizes()).apply("Slice", [1], time_weights.sizes(1), [2])
    memory = _joined([older, newest], 2)
    by_unit = (memory * time_weights).reshape(x.sizes(0, 1), time_weights.sizes(0, 1) / rank, -1)
    y = by_unit.apply("ReduceSum", [2], keepdims=0)
    y = y + bias if bias.name else y
    return [y if grid.scale else _ACTIVATIONS[fused_activation_function](y), memory.reshape(state.sizes())]


def _scan(
    step: Callable[..., list[Value]], driven: Value, states: Sequence[Value], recurrent: Value, backwards: bool
) -> list[Value]:
    """Every step's first state, then the last of each. `step` gets `driven[t] + states[0] @ recurrent` and them."""
    outer, code = driven.graph, helper.np_dtype_to_tensor_dtype(driven.dtype)
    body = outer.create_new_graph_with_same_config()
    body.parent_graph = outer
    shapes = [outer.get_shape(state.name) for state in states]
    for shape in (*shapes, [-1, -1]):
        body.add_graph_input(utils.make_name(f"{driven.scope}/step"), code, shape)
    *before, row = (Value(body, name, driven.scope) for name in body.input_names)
    after = step(row + before[0].apply("MatMul", recurrent), *before)
    for result, shape in zip([*after, after[0]], [*shapes, shapes[0]], strict=True):
        body.add_graph_output(result.apply("Identity").name, code, shape)
    direction = [int(backwards)]
    node = outer.make_node(
        "Scan",
        [x.name for x in (*states, driven)],
        {"num_scan_inputs": 1, "scan_input_directions": direction, "scan_output_directions": direction},
        len(states) + 1,
        op_name_scope=driven.scope,
        shapes=[*shapes, [-1, *shapes[0]]],
        dtypes=[code] * (len(states) + 1),
        branches={"body": body},
    )
    *last, y = (Value(outer, name, driven.scope) for name in node.output)
    return [y, *last]


def _inputs(
    x: Value, other: Sequence[Value], weights: Sequence[Value], other_weights: Sequence[Value], side: int
) -> tuple[Value, Sequence[Value]]:
    """A second input with weights of its own feeds both directions. Without, it is the backward one's only input."""
    if other_weights:
        return _joined([x, *other], -1), [_joined(pair, 1) for pair in zip(weights, other_weights, strict=True)]
    return other[0] if other and side else x, weights


def _coupled(gates: Sequence[Value], sign: int) -> list[Value]:
    """An input gate that is left out is 1 less the forget gate: the same sigmoid of the opposite sum."""
    given = _given(gates)
    return [given[0] * sign, *given] if given and not gates[0].name else given


def _given(operands: Sequence[Value]) -> list[Value]:
    return [x for x in operands if x.name]


def _joined(parts: Sequence[Value], axis: int = 0) -> Value:
    return parts[0].apply("Concat", *parts[1:], axis=axis)


def _clipped(x: Value, limit: float) -> Value:
    return x.apply("Clip", -limit, limit) if limit > 0 else x


def _time_first(x: Value, time_major: int) -> Value:
    """A matrix is a single step."""
    if x.rank == 2:
        return x.apply("Unsqueeze", [0])
    return x if time_major else x.transpose(1, 0, 2)


def _like_input(y: Value, x: Value, time_major: int) -> Value:
    if x.rank == 2:
        return y.apply("Squeeze", [0])
    return y if time_major else y.transpose(1, 0, 2)


def _shaped_like(results: Sequence[Value], states: Sequence[Value]) -> list[Value]:
    return [result.reshape(state.sizes()) for result, state in zip(results, states, strict=True)]

"""TensorFlow Lite's fused recurrent layers. Each returns its results, and then the new value of each state.

They are computed in floats. Where the file is quantised, the state is rounded and saturates as the interpreter's does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxcl.converters.handlers.bits import has_sign_bit
from onnxcl.converters.handlers.scans import scan
from onnxcl.converters.handlers.values import Value, concatenate, translates

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda x: x,
    "RELU": lambda x: x.apply("Relu"),
    "RELU6": lambda x: x.apply("Clip", 0, 6),
    "RELU_N1_TO_1": lambda x: x.apply("Clip", -1, 1),
    "SIGN_BIT": lambda x: has_sign_bit(x).cast(x.dtype),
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


class _Grids(NamedTuple):
    """The file's quantisation of each operand."""

    operand_scales: Sequence[float]
    operand_lows: Sequence[float]
    operand_highs: Sequence[float]

    def of(self, operand: int) -> _Grid:
        return _Grid(self.operand_scales[operand], self.operand_lows[operand], self.operand_highs[operand])


class _LstmOptions(NamedTuple):
    fused_activation_function: str
    cell_clip: float
    proj_clip: float


@dataclass(frozen=True)
class _Lstm:
    """One direction. A list holds a tensor for each gate: input, forget, cell and output."""

    weights: Sequence[Value]
    recurrent: Sequence[Value]  # matrices, or their diagonals
    peepholes: Sequence[Value]  # the cell has none
    biases: Sequence[Value]
    projection: Sequence[Value]  # weights and a bias, as far as it has them
    norms: Sequence[Value]
    options: _LstmOptions
    h_grid: _Grid = _Grid()
    c_grid: _Grid = _Grid()

    @classmethod
    def of(cls, operands: Sequence[Value], norms: Sequence[Value], options: _LstmOptions) -> "_Lstm":
        if options.fused_activation_function == "NONE":
            raise ValueError("it has no activation, and the interpreter then computes with uninitialised memory")
        projection = _given(operands[15:17]) if operands[15].name else []
        gates = (_coupled(operands[start:end], -1) for start, end in ((0, 4), (4, 8), (8, 11), (11, 15)))
        weights, recurrent, peepholes, biases = gates
        return cls(weights, recurrent, peepholes, biases, projection, _coupled(norms, 1), options)

    def run(self, x: Value, h: Value, c: Value, *, backwards: bool = False) -> list[Value]:
        """Every step's output, and the last h and c. Time comes first."""
        h = h.reshape(x.size(1), (self.projection or self.biases)[0].size(0))
        c = c.reshape(x.size(1), self.biases[0].sizes())
        if self._fits_onnx(x, c):
            return self._run_onnx(x, h, c, backwards)
        driven = x.apply("MatMul", concatenate(self.weights).transpose(1, 0))
        if not self.norms:
            driven = self._saturated(driven + concatenate(self.biases))
        square = [w if w.rank == 2 else w * w.constant(np.eye(w.shape[0] or 0), w.dtype) for w in self.recurrent]
        return _scan(self._step, driven, [h, c], concatenate(square).transpose(1, 0), backwards)

    def _fits_onnx(self, x: Value, c: Value) -> bool:
        """ONNX cannot clip the cell, but that grows by at most 1 a step."""
        activation, cell_clip, _ = self.options
        steps, start = x.shape[0], c.known
        is_bounded = steps is not None and start is not None and steps + np.abs(start).max() <= cell_clip
        is_plain = not (self.norms or self.projection or self.c_grid.scale) and activation == "TANH"
        return is_plain and all(x.rank == 2 for x in self.recurrent) and (cell_clip <= 0 or is_bounded)

    def _run_onnx(self, x: Value, h: Value, c: Value, backwards: bool) -> list[Value]:
        def stacked(gates: Sequence[Value]) -> Value:
            """ONNX has the output gate second."""
            return concatenate([gates[0], gates[-1], *gates[1:-1]]).unsqueeze(0)

        biases = stacked(self.biases).apply("Pad", x.vector(0, 0, 0, self.biases[0].sizes() * 4))
        y, *last = x.several(
            3,
            "LSTM",
            *(stacked(self.weights), stacked(self.recurrent), biases, None),
            *(state.unsqueeze(0) for state in (h, c)),
            *([stacked(self.peepholes)] if self.peepholes else []),
            direction="reverse" if backwards else "forward",
            hidden_size=self.biases[0].shape[0],
        )
        return [y.squeeze(1), *(state.squeeze(0) for state in last)]

    def _step(self, total: Value, h: Value, c: Value) -> list[Value]:
        totals = total.split(4, axis=1)
        activation = _ACTIVATIONS["TANH" if self.c_grid.scale else self.options.fused_activation_function]

        def gate(number: int, seen: Value | None = None) -> Value:
            total = totals[number]
            if self.peepholes and seen is not None:
                total += seen * self.peepholes[min(number, 2)]
            if self.norms:
                return total.apply("LayerNormalization", self.norms[number], self.biases[number], epsilon=1e-8)
            return self._saturated(total)

        c = gate(1, c).apply("Sigmoid") * c + gate(0, c).apply("Sigmoid") * activation(gate(2))
        c = _clipped(self.c_grid.fit(c), self.options.cell_clip)
        h = gate(3, c).apply("Sigmoid") * activation(c)
        if self.projection:
            h = _clipped(h.apply("Gemm", *self.projection, transB=1), self.options.proj_clip)
        return [self.h_grid.fit(h), c]

    def _saturated(self, total: Value) -> Value:
        return _clipped(total, _GATE_LIMIT) if self.c_grid.scale else total


@translates("TFL_LSTM", "TFL_UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    x: Value, *operands: Value, options: _LstmOptions, grids: _Grids, time_major: int = 1, kernel_type: str = "FULL"
) -> list[Value]:
    if kernel_type != "FULL":
        raise ValueError("its kernel is the BASIC one of the first converters")
    h, c = operands[17:19]
    layer = replace(_Lstm.of(operands, operands[19:], options), h_grid=grids.of(18), c_grid=grids.of(19))
    y, *last = layer.run(_time_first(x, time_major), h, c)
    return [_like_input(y, x, time_major), *_shaped_like(last, [h, c])]


@translates("TFL_BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(
    x: Value, *operands: Value, options: _LstmOptions, merge_outputs: int, time_major: int
) -> list[Value]:
    states, other = operands[34:38], _given(operands[38:39])
    outputs, last = [], []
    for side in range(2):
        layer = _Lstm.of(operands[17 * side :], [], options)
        data, weights = _inputs(x, other, layer.weights, _coupled(operands[39 + 4 * side :][:4], -1), side)
        h, c = states[2 * side :][:2]
        y, *own = replace(layer, weights=weights).run(_time_first(data, time_major), h, c, backwards=bool(side))
        outputs.append(_like_input(y, x, time_major))
        last += own
    return [*([concatenate(outputs, -1)] if merge_outputs else outputs), *_shaped_like(last, states)]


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
    return [*([concatenate(outputs, -1)] if merge_outputs else outputs), *last]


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
    grids: _Grids,
) -> list[Value]:
    """The state holds each filter's latest features, the oldest first. The integer kernel has no activation."""
    grid = grids.of(4)
    newest = grid.fit(x.apply("Gemm", feature_weights, transB=1)).unsqueeze(2)
    older = state.reshape(x.size(0), time_weights.sizes()).apply("Slice", [1], time_weights.sizes(1), [2])
    memory = concatenate([older, newest], 2)
    by_unit = (memory * time_weights).reshape(x.size(0), time_weights.size(0) / rank, -1)
    y = by_unit.apply("ReduceSum", [2], keepdims=0)
    y = y + bias if bias.name else y
    return [y if grid.scale else _ACTIVATIONS[fused_activation_function](y), memory.reshape(state.sizes())]


def _scan(
    step: Callable[..., list[Value]], driven: Value, states: Sequence[Value], recurrent: Value, backwards: bool
) -> list[Value]:
    """Every step's first state, then the last of each. `step` gets `driven[t] + states[0] @ recurrent` and them."""

    def advance(*operands: Value) -> list[Value]:
        *before, row = operands
        after = step(row + before[0].apply("MatMul", recurrent), *before)
        return [*after, after[0]]

    *last, y = scan(advance, states, [driven], reverse=backwards)
    y.graph.set_shape(y.name, [-1, *y.graph.get_shape(states[0].name)])  # inference loses it in the body
    return [y, *last]


def _inputs(
    x: Value, other: Sequence[Value], weights: Sequence[Value], other_weights: Sequence[Value], side: int
) -> tuple[Value, Sequence[Value]]:
    """A second input with weights of its own feeds both directions. Without, it is the backward one's only input."""
    if other_weights:
        return concatenate([x, *other], -1), [concatenate(pair, 1) for pair in zip(weights, other_weights, strict=True)]
    return other[0] if other and side else x, weights


def _coupled(gates: Sequence[Value], sign: int) -> list[Value]:
    """An input gate that is left out is 1 less the forget gate: the same sigmoid of the opposite sum."""
    given = _given(gates)
    return [given[0] * sign, *given] if given and not gates[0].name else given


def _given(operands: Sequence[Value]) -> list[Value]:
    return [x for x in operands if x.name]


def _clipped(x: Value, limit: float) -> Value:
    return x.apply("Clip", -limit, limit) if limit > 0 else x


def _time_first(x: Value, time_major: int) -> Value:
    """A matrix is a single step."""
    if x.rank == 2:
        return x.unsqueeze(0)
    return x if time_major else x.transpose(1, 0, 2)


def _like_input(y: Value, x: Value, time_major: int) -> Value:
    if x.rank == 2:
        return y.squeeze(0)
    return y if time_major else y.transpose(1, 0, 2)


def _shaped_like(results: Sequence[Value], states: Sequence[Value]) -> list[Value]:
    return [result.reshape(state.sizes()) for result, state in zip(results, states, strict=True)]

"""A loop that is exactly an LSTM or a GRU becomes ONNX's operator, which multiplies the inputs of all turns at once.

Every state and every written element must be accounted for, so a mask, a clip or any other extra keeps the Loop.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from onnxcl.converters.control.counting import Counting
from onnxcl.converters.control.functions import Function, origin
from onnxcl.converters.control.lists import Dense
from onnxcl.converters.control.subgraphs import Item, static_shape
from onnxcl.converters.handlers.values import Value

Affine = dict[str, NDArray[Any]]  # the matrix that multiplies each tensor, by the tensor's name
_BIAS = ""
_SUMS = ("Add", "AddV2", "BiasAdd")
_ACTIVATIONS = ("Sigmoid", "Tanh", "Relu")


@dataclass(frozen=True)
class _Cell:
    operator: str
    states: Sequence[int]  # their positions, with the hidden one first
    activations: Sequence[str]
    gates: Sequence[Affine]  # in ONNX's order
    reset_bias: NDArray[Any] | float = 0  # what a GRU adds to its last gate before the reset


def as_recurrent_layer(
    body: Function, counting: Counting, initial: Mapping[int, Item], states: Sequence[int], elements: Sequence[Any]
) -> tuple[Value, dict[int, Value]] | None:
    """Every turn's hidden state and the last states, if these `states` and written `elements` are those of a cell."""
    if len(states) not in (1, 2) or any(body.inputs[n].dtype not in (tf.float32, tf.float16) for n in states):
        return None
    patterns = _Patterns(body, counting)
    cells = (
        patterns.grus(*states) if len(states) == 1 else (x for p in permutations(states) for x in patterns.lstms(*p))
    )
    if (cell := next(cells, None)) is None or any(origin(x) is not patterns.after(cell.states[0]) for x in elements):
        return None
    hidden = body.inputs[cell.states[0]].name
    others = {name for gate in cell.gates for name in gate} - {hidden, _BIAS}
    if len(others) != 1 or not all({hidden, *others} <= gate.keys() for gate in cell.gates):
        return None
    read = body.graph.get_tensor_by_name(source := others.pop()).op
    position = body.position(read.inputs[0]) if read.type == "TensorListGetItem" else None
    if position is None or patterns.after(position) is not body.inputs[position]:
        return None
    if not counting.is_turn(read.inputs[1]) or not isinstance(initial[position], Dense) or counting.turns is None:
        return None
    x, first = initial[position].rows, [initial[n] for n in cell.states]
    units = len(cell.gates[0][hidden])
    if any(static_shape(state)[1:] != [units] for state in first):
        return None
    if not counting.covers(position):
        x = x.apply("Slice", [0], counting.turns.at_least(0).reshape(1))
    return _layer(cell, x, first, source, hidden)


def _layer(cell: _Cell, x: Value, first: Sequence[Value], read: str, hidden: str) -> tuple[Value, dict[int, Value]]:
    units = len(cell.gates[0][hidden])

    def joined(matrices: Sequence[Any]) -> Value:
        matrices = [np.broadcast_to(matrix, (len(np.atleast_2d(matrix)), units)) for matrix in matrices]
        return x.constant(np.concatenate(matrices, 1).T[None], x.dtype)

    w, r = (joined([gate[name] for gate in cell.gates]) for name in (read, hidden))
    biases = [*(gate.get(_BIAS, 0) for gate in cell.gates), *[0] * (len(cell.gates) - 1), cell.reset_bias]
    options = {"linear_before_reset": 1} if cell.operator == "GRU" else {}
    operands = (w, r, joined(biases).reshape(1, -1), None, *(state.apply("Unsqueeze", [0]) for state in first))
    rows, *last = x.several(
        1 + len(first), cell.operator, *operands, activations=cell.activations, hidden_size=units, **options
    )
    return rows.apply("Squeeze", [1]), {n: y.apply("Squeeze", [0]) for n, y in zip(cell.states, last, strict=True)}


class _Patterns:
    def __init__(self, body: Function, counting: Counting) -> None:
        self._body, self._known = body, counting.known

    def after(self, position: int) -> Any:
        return origin(self._body.outputs[position])

    def lstms(self, hidden: int, memory: int) -> Iterator[_Cell]:
        """c = forget * c + admit * candidate, and h = output * squash(c)."""
        for output, squashed in _either(self.after(hidden), "Mul"):
            if squashed.op.type not in _ACTIVATIONS or origin(squashed.op.inputs[0]) is not self.after(memory):
                continue
            for forget, admit, candidate in self._mixes(memory):
                (f, *same, g), gates = zip(*map(self._gate, (admit, output, forget, candidate)), strict=True)
                if all(gates) and same == [f, f]:
                    yield _Cell("LSTM", (hidden, memory), (f, g, squashed.op.type), gates)

    def grus(self, hidden: int) -> Iterator[_Cell]:
        """h = update * h + (1 - update) * squash(direct + reset * recurrent)."""
        name = self._body.inputs[hidden].name
        for update, rest, candidate in self._mixes(hidden):
            if rest.op.type != "Sub" or origin(rest.op.inputs[1]) is not update or self._scalar(rest.op.inputs[0]) != 1:
                continue
            sums = _either(origin(candidate.op.inputs[0]), *_SUMS) if candidate.op.type in _ACTIVATIONS else ()
            for direct, reset, recurrent in ((a, *pair) for a, b in sums for pair in _either(b, "Mul")):
                (f, same), gates = zip(*map(self._gate, (update, reset)), strict=True)
                outer, inner = self._affine(direct), self._affine(recurrent)
                if all(gates) and same == f and outer and name not in outer and inner.keys() - {_BIAS} == {name}:
                    last = outer | {name: inner[name]}
                    yield _Cell("GRU", (hidden,), (f, candidate.op.type), (*gates, last), inner.get(_BIAS, 0))

    def _mixes(self, position: int) -> Iterator[tuple[Any, Any, Any]]:
        """Each a, b and c for which a state becomes a * state + b * c."""
        for kept, added in _either(self.after(position), *_SUMS):
            for a, state in _either(kept, "Mul"):
                if state is self._body.inputs[position]:
                    yield from ((a, b, c) for b, c in _either(added, "Mul"))

    def _gate(self, tensor: Any) -> tuple[str, Affine]:
        operation = tensor.op
        if operation.type in _ACTIVATIONS:
            return operation.type, self._affine(operation.inputs[0])
        for capped, low in _either(tensor, "Maximum"):  # Keras 2's hard_sigmoid
            for x, high in _either(capped, "Minimum"):
                if (self._scalar(low), self._scalar(high)) == (0, 1) and (inner := self._affine(x)):
                    return "HardSigmoid", _scaled(_sum(inner, {_BIAS: np.array([[-0.5]])}), 5)
        return "", {}

    def _scalar(self, tensor: Any) -> float | None:
        return None if (known := self._known(tensor)) is None or known.ndim else float(known)

    def _affine(self, tensor: Any) -> Affine:
        """Empty unless the tensor is a sum of constant rows, and of matrices times constant ones."""
        if (known := self._known(tensor)) is not None:
            return {_BIAS: known.reshape(1, -1)} if known.shape[:-1] in ((), (1,)) else {}
        tensor = origin(tensor)
        operation = tensor.op
        if operation.type in _SUMS:
            a, b = map(self._affine, operation.inputs)
            return _sum(a, b) if a and b else {}
        for x, factor in _either(tensor, "Mul"):
            if (scale := self._scalar(factor)) is not None:
                return _scaled(self._affine(x), scale)
        if operation.type == "Split" and self._scalar(operation.inputs[0]) in (1, -1):
            whole, count = self._affine(operation.inputs[1]), len(operation.outputs)
            return {
                name: x if x.shape[1] == 1 else np.hsplit(x, count)[tensor.value_index] for name, x in whole.items()
            }
        if operation.type != "MatMul" or operation.get_attr("transpose_a") or operation.get_attr("transpose_b"):
            return {}
        left, matrix = origin(operation.inputs[0]), self._known(operation.inputs[1])
        if matrix is None or left.op.type != "ConcatV2":
            return {} if matrix is None else {left.name: matrix}
        *parts, axis = map(origin, left.op.inputs)  # as in TensorFlow 1's cells
        widths = [x.shape[-1] for x in parts]
        if self._scalar(axis) not in (1, -1) or None in widths or len({x.name for x in parts}) < len(parts):
            return {}
        return dict(zip((x.name for x in parts), np.vsplit(matrix, np.cumsum(widths[:-1])), strict=True))


def _either(tensor: Any, *types: str) -> Iterator[tuple[Any, ...]]:
    """The operands in both orders, if it is the result of such an operation."""
    return permutations(map(origin, tensor.op.inputs)) if tensor.op.type in types else iter(())


def _sum(a: Affine, b: Affine) -> Affine:
    return a | b | {name: a[name] + b[name] for name in a.keys() & b.keys()}


def _scaled(a: Affine, factor: float) -> Affine:
    return {name: matrix * factor for name, matrix in a.items()}

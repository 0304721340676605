"""A While becomes a Loop.

A list that the loop reads, or writes in a branch, is carried from turn to turn like any state. One that only gets an
element in each turn is not: the Loop collects those elements, and they are all written afterwards.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from onnx import TensorProto
from tf2onnx import utils

from onnxcl.converters.control import lists
from onnxcl.converters.control.calls import Call
from onnxcl.converters.control.cells import as_recurrent_layer
from onnxcl.converters.control.complex_parts import NOT_IN_LISTS, Parts
from onnxcl.converters.control.counting import Counting, is_constant
from onnxcl.converters.control.functions import Loop, origin
from onnxcl.converters.control.list_operations import write
from onnxcl.converters.control.ragged import Ragged, RaggedList
from onnxcl.converters.control.subgraphs import (
    Item,
    captured,
    controlled,
    copied,
    parameter,
    static_shape,
    subgraph,
    truth,
)
from onnxcl.converters.handlers.values import Value

_WRITES = ("TensorListSetItem", "TensorListPushBack")  # the list comes first, and the element last
_READS_ALL = ("TensorListStack", "TensorListGather", "TensorListLength")


def translate_loop(caller: Call, loop: Loop, initial: Mapping[int, Item], wanted: Sequence[int]) -> dict[int, Item]:
    translation = _Translation(caller, loop, initial, wanted)
    results = translation.as_layer() or translation.as_loop()
    return {position: results.get(position, initial[position]) for position in wanted}


class _Translation:
    def __init__(self, caller: Call, loop: Loop, initial: Mapping[int, Item], wanted: Sequence[int]) -> None:
        self._caller, self._loop, self._initial, self._wanted = caller, loop, initial, wanted
        self._counting, self._scope, body = Counting(caller, loop, initial), loop.operation.name, loop.body
        tested = loop.tested if self._counting.turns is None else set()
        moving = sorted(loop.needed({*wanted, *tested}) - loop.invariants)
        last = {n: origin(body.outputs[n]).op for n in moving}
        writes = {n: x for n, x in last.items() if x.type in _WRITES and body.position(x.inputs[0]) == n}
        results = (x for n in moving for x in (writes[n].inputs[1:] if n in writes else [body.outputs[n]]))
        read = body.reads(results) | tested
        self._writes = {n: operation for n, operation in writes.items() if n not in read}
        self._carried = [n for n in moving if n not in self._writes]

    def as_layer(self) -> dict[int, Item] | None:
        counting = self._counting
        if counting.turns is None or counting.steps.keys() & self._wanted or any(map(self._needs_index, self._writes)):
            return None
        states = [n for n in self._carried if n not in counting.steps]
        elements = [operation.inputs[-1] for operation in self._writes.values()]
        if (layer := as_recurrent_layer(self._loop.body, counting, self._initial, states, elements)) is None:
            return None
        rows, finals = layer
        return finals | {n: self._written(n, None, lists.Dense(rows)) for n in self._writes}

    def as_loop(self) -> dict[int, Item]:
        if not self._carried and not self._writes:
            return {}
        states = {n: self._initial[n] for n in self._carried}
        shapes = {n: self._shapes(n, x) for n, x in states.items()}
        while True:  # until the lists leave a turn in the form in which they entered it
            before, turn = self._turn(states, shapes)
            values = turn.values([self._loop.body.outputs[n] for n in states])
            after = {n: lists.like(x, before[n]) for n, x in zip(states, values, strict=True)}
            states = {n: lists.like(x, after[n]) for n, x in states.items()}
            wider = {n: self._shapes(n, x, before[n], after[n]) for n, x in states.items()}
            if all(type(states[n]) is type(before[n]) and wider[n] == shapes[n] for n in states):
                break
            shapes = wider
        collector = _Collector(self._caller.graph)
        for n in states:
            for parts in zip(tf.nest.flatten(states[n]), tf.nest.flatten(after[n]), shapes[n], strict=True):
                collector.carry(*parts)
        collected = {n: self._collect(n, turn, collector) for n in self._writes}
        finals = collector.finish(turn.graph, self._counting.turns, *self._conditions(turn, after))
        results = dict(tf.nest.pack_sequence_as(states, finals))
        return results | {n: self._written(n, *(read and read() for read in x)) for n, x in collected.items()}

    def _shapes(self, position: int, item: Item, *others: Item) -> list[Any]:
        """For each tensor of a state, a shape that it has in all of these."""
        if isinstance(item, Value):
            return [self._loop.shapes[position]]
        shapes = [static_shape(x) for x in tf.nest.flatten(item)]
        for other in (x for x in others if type(x) is type(item)):
            parts = zip(shapes, tf.nest.flatten(other), strict=True)
            shapes = [shape.most_specific_compatible_shape(static_shape(x)) for shape, x in parts]
        return shapes

    def _turn(self, states: Mapping[int, Item], shapes: Mapping[int, list[Any]]) -> tuple[dict[int, Item], Call]:
        """A new body: its states, and the call that fills it."""
        outer, graph, before = self._caller.graph, subgraph(self._caller.graph), {}
        for dtype in (TensorProto.INT64, TensorProto.BOOL):
            parameter(graph, self._scope, dtype, [])
        for n, item in states.items():
            parts = zip(tf.nest.flatten(item), shapes[n], strict=True)
            inputs = [parameter(graph, self._scope, outer.get_dtype(x.name), shape) for x, shape in parts]
            before[n] = tf.nest.pack_sequence_as(item, inputs)
        return before, self._caller.call(self._loop.body, graph, self._fixed(graph) | before)

    def _fixed(self, graph: Any) -> dict[int, Item]:
        return {n: captured(graph, x) for n, x in self._initial.items() if n in self._loop.invariants}

    def _conditions(self, turn: Call, after: Mapping[int, Item]) -> tuple[Value, Value]:
        """Whether there is a first turn, and whether there is another."""
        outer, condition = self._caller.graph, self._loop.condition
        if self._counting.turns is not None:
            going = Value(turn.graph, turn.graph.input_names[1], self._scope)
            return Value(outer, "", self._scope).constant(True, bool), going
        first = self._caller.call(condition, outer, self._initial)
        again = self._caller.call(condition, turn.graph, {**self._fixed(turn.graph), **after})
        return truth(*first.values(condition.outputs)), truth(*again.values(condition.outputs))

    def _needs_index(self, position: int) -> bool:
        operation = self._writes[position]
        if operation.type == "TensorListPushBack" or self._counting.is_turn(operation.inputs[1]):
            return False
        return not (is_constant(self._counting.known(operation.inputs[1]), 0) and self._has_one_shape(position))

    def _has_one_shape(self, position: int) -> bool:
        """TensorFlow stacks no elements of different shapes either."""
        element = self._writes[position].inputs[-1]
        is_stacked = _is_only_stacked(self._loop.operation.outputs[position], self._caller.function.outputs)
        return element.dtype != tf.variant and (element.shape.is_fully_defined() or is_stacked)

    def _collect(self, position: int, turn: Call, collector: _Collector) -> tuple[Any, Any]:
        """Functions that give the indices and the elements, once the Loop is finished."""
        *index, element = turn.values(self._writes[position].inputs[1:])
        indices = collector.stack(index[0].cast(np.int64)) if self._needs_index(position) else None
        if isinstance(element, Ragged):
            parts = [collector.pack(x) for x in element.parts]
            return indices, lambda: RaggedList(tuple(read() for read in parts))
        if not isinstance(element, Value):
            raise ValueError(NOT_IN_LISTS if isinstance(element, Parts) else "its TensorArrays must hold plain tensors")
        if self._has_one_shape(position):
            rows = collector.stack(element)
            return indices, lambda: lists.Dense(rows())
        return indices, collector.pack(element)

    def _written(self, position: int, indices: Value | None, new: Item) -> Item:
        operation, items = self._writes[position], self._initial[position]
        in_order = operation.type == "TensorListSetItem" and self._counting.is_turn(operation.inputs[1])
        if in_order and self._counting.covers(position):
            return new
        if isinstance(new, RaggedList) or not isinstance(items, lists.List):
            raise ValueError("ragged tensors can only be in the lists that tf.map_fn makes")
        if operation.type == "TensorListPushBack":
            return lists.extended(items, new)
        if indices is not None:
            return write(operation, items, indices, new)
        # Without `return_sequences`, Keras writes every turn's output to the first place.
        return lists.put(items, None, new if in_order else lists.Dense(new.rows.apply("Slice", [-1], [lists.END])))


class _Collector:
    """The inputs and outputs of a Loop. What it collects is returned as a function, to be called after `finish`."""

    def __init__(self, outer: Any) -> None:
        self._outer = outer
        self._initial: list[Value] = []
        self._states: list[tuple[Value, Any]] = []  # each with its shape
        self._stacked: list[Value] = []
        self._finals: list[Value] = []
        self._stacks: list[Value] = []
        self._plain = 0  # how many of the states are not sequences

    def carry(self, initial: Value, following: Value, shape: Any) -> None:
        self._initial.append(initial)
        self._states.append((copied(following, shape), shape))
        self._plain += 1

    def stack(self, x: Value) -> Any:
        number = len(self._stacked)
        self._stacked.append(copied(x))
        return lambda: self._stacks[number]

    def pack(self, x: Value) -> Any:
        """Values of any shapes go into a sequence, which grows without being copied."""
        number, code = len(self._states), x.graph.get_dtype(x.name)
        kind = _SequenceOf(code)
        nothing = Value(self._outer, "", x.scope).constant([], x.dtype)
        self._initial.append(_declared("SequenceConstruct", [nothing], kind, None))
        sequence = parameter(x.graph, x.scope, kind, None)
        self._states.append((_declared("SequenceInsert", [sequence, x.reshape(-1)], kind, None), tf.TensorShape(None)))
        shapes = self.stack(copied(x.sizes(), [static_shape(x).rank]))
        return lambda: lists.pack(_declared("ConcatFromSequence", [self._finals[number]], code, [-1], axis=0), shapes())

    def finish(self, body: Any, turns: Value | None, first: Value, again: Value) -> list[Value]:
        """The last values of what was carried."""
        known = None if turns is None else turns.known
        rows = tf.TensorShape([None if known is None else max(int(known), 0)])
        outputs = [*self._states, *((x, rows.concatenate(static_shape(x))) for x in self._stacked)]
        body.outputs = [copied(again).name, *(x.name for x, _ in outputs)]
        kinds = [(body.get_dtype(x.name), shape) for x, shape in outputs]
        results = controlled("Loop", [turns, first, *self._initial], kinds, body=body)
        self._finals, self._stacks = results[: len(self._states)], results[len(self._states) :]
        return self._finals[: self._plain]


class _SequenceOf(utils.SeqType):  # type: ignore[misc]
    """It can be looked up in tables of types, as the codes of tensors can."""

    def __hash__(self) -> int:
        return hash(("sequence", self.dtype))


def _declared(operator: str, inputs: Sequence[Value], dtype: Any, shape: list[int] | None, **attributes: Any) -> Value:
    """tf2onnx infers nothing about sequences."""
    graph, scope, names = inputs[0].graph, inputs[0].scope, [x.name for x in inputs]
    node = graph.make_node(operator, names, attributes, op_name_scope=scope, shapes=[shape], dtypes=[dtype])
    return Value(graph, node.output[0], scope)


def _is_only_stacked(items: Any, outputs: Sequence[Any]) -> bool:
    return all(items is not x for x in outputs) and all(
        _is_only_stacked(user.outputs[0], outputs) if user.type == "Identity" else user.type in _READS_ALL
        for user in items.consumers()
    )

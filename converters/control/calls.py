"""One call of a function: its operations are copied into one of tf2onnx's graphs, and its branches become If."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tf2onnx import utils

from onnxcl.converters.control import lists
from onnxcl.converters.control.complex_parts import NOT_IN_LISTS, joined, parted
from onnxcl.converters.control.functions import BRANCHES, CALLS, LOOPS, Function, Loop, first_argument, origin
from onnxcl.converters.control.list_operations import LIST_OPERATIONS
from onnxcl.converters.control.subgraphs import (
    Item,
    captured,
    controlled,
    copied,
    listed,
    small_constant,
    static_shape,
    subgraph,
    truth,
)
from onnxcl.converters.failures import Refusal
from onnxcl.converters.handlers.values import Value

# From the caller, the loop, its initial states and the positions of the wanted results, to those results.
LoopTranslator = Callable[["Call", Loop, Mapping[int, Item], Sequence[int]], dict[int, Item]]


class Call:
    """`arguments` are by position. Only the outermost call, which has `names_taken`, keeps its operations' names."""

    def __init__(
        self,
        function: Function,
        graph: Any,
        arguments: Mapping[int, Item],
        translate_loop: LoopTranslator,
        names_taken: Collection[str] | None = None,
    ) -> None:
        self.function, self.graph = function, graph
        self._translate_loop, self._names_taken = translate_loop, names_taken
        self._values = {function.inputs[position].name: joined(x) for position, x in arguments.items()}

    def call(self, function: Function, graph: Any, arguments: Mapping[int, Item]) -> Call:
        return Call(function, graph, arguments, self._translate_loop)

    def values(self, tensors: Sequence[Any]) -> list[Item]:
        for operation, wanted in self.function.steps(tensors, self._values):
            positions = self.function.operands(operation, wanted)
            operands = {n: _within(operation.name, self._value(operation.inputs[n])) for n in positions}
            try:
                results = self._results(operation, operands, wanted)
            except Refusal:
                raise
            except ValueError as error:
                raise Refusal(operation.name, str(error)) from error
            self._values |= {operation.outputs[index].name: x for index, x in results.items()}
        return [parted(self._value(x)) for x in tensors]

    def known(self, tensor: Any) -> NDArray[Any] | None:
        """The contents, if they are constant."""
        source = origin(tensor)
        for name in (tensor.name, source.name):
            if name in self.function.folded:
                return np.asarray(self.function.folded[name])
        if source.op.type == "Const":
            return np.asarray(tf.get_static_value(source))
        return x.known if isinstance(x := self._values.get(source.name), Value) else None

    def _value(self, tensor: Any) -> Item:
        if tensor.name not in self._values:
            contents = np.asarray(self.function.folded[tensor.name])
            self._values[tensor.name] = Value(self.graph, "", tensor.op.name).constant(contents, contents.dtype)
        return self._values[tensor.name]

    def _results(self, operation: Any, operands: dict[int, Item], wanted: list[int]) -> dict[int, Item]:
        takes_list = not all(isinstance(x, Value) for x in operands.values())
        if operation.type in LOOPS:
            initial = {n: parted(x) for n, x in operands.items()}
            results = self._translate_loop(self, self.function.loop(operation), initial, wanted)
        elif operation.type in (*BRANCHES, *CALLS):
            first, callees = first_argument(operation), self.function.branches(operation)
            arguments = {n - first: parted(x) for n, x in operands.items() if n >= first}
            if operation.type.endswith("If"):
                conditions = [truth(operands[0])]
            else:  # an index out of range takes the last
                conditions = [operands[0].equal(number) for number in range(len(callees) - 1)]
            results = dict(zip(wanted, self._branch(self.graph, conditions, callees, arguments, wanted), strict=True))
        elif operation.type in LIST_OPERATIONS and (takes_list or operation.type not in ("Identity", "Shape")):
            if any(x.dtype.is_complex for x in (*operation.inputs, *operation.outputs)):
                raise ValueError(NOT_IN_LISTS)
            results = dict(enumerate(LIST_OPERATIONS[operation.type](operation, *operands.values())))
        elif takes_list:
            raise ValueError("it cannot take a TensorArray or an encoded ragged tensor")
        else:
            return dict(enumerate(self._copy(operation, list(operands.values()))))
        results = {n: joined(x) for n, x in results.items()}
        return {n: copied(x, operation.outputs[n].shape) if isinstance(x, Value) else x for n, x in results.items()}

    def _branch(
        self,
        graph: Any,
        conditions: list[Value],
        callees: list[Function],
        operands: dict[int, Item],
        wanted: list[int],
    ) -> list[Item]:
        """The results of the first callee whose condition holds. The last callee has no condition."""
        if not conditions:
            return self.call(callees[0], graph, operands).values([callees[0].outputs[n] for n in wanted])
        condition, *others = conditions
        if (holds := condition.known) is not None:
            if holds:
                return self._branch(graph, [], callees, operands, wanted)
            return self._branch(graph, others, callees[1:], operands, wanted)
        then_graph, else_graph = subgraph(graph), subgraph(graph)
        yes = self._branch(then_graph, [], callees, captured(then_graph, operands), wanted)
        others, operands = captured(else_graph, others), captured(else_graph, operands)
        no = self._branch(else_graph, others, callees[1:], operands, wanted)
        yes = list(map(lists.like, yes, no))
        no = list(map(lists.like, no, yes))
        kinds = []
        for a, b in zip(tf.nest.flatten(yes), tf.nest.flatten(no), strict=True):
            then_graph.outputs.append(copied(a).name)
            else_graph.outputs.append(copied(b).name)
            shape = static_shape(a).most_specific_compatible_shape(static_shape(b))
            kinds.append((then_graph.get_dtype(a.name), shape))
        results = controlled("If", [condition], kinds, then_branch=then_graph, else_branch=else_graph)
        return list(tf.nest.pack_sequence_as(yes, results))

    def _copy(self, operation: Any, operands: Sequence[Value]) -> list[Value]:
        source, names = self.function.nodes[operation.name], [x.name for x in operation.outputs]
        keeps_name = self._names_taken is not None and set(names).isdisjoint(self._names_taken)
        node = self.graph.make_node(
            source.op_type,
            [x.name for x in operands],
            {attribute.name: copy.deepcopy(attribute) for attribute in source.attribute},
            len(names),
            skip_conversion=False,
            name=operation.name if keeps_name else utils.make_name(operation.name),
            shapes=list(map(listed, _result_shapes(operation, operands))),
            dtypes=[self.function.dtypes[name] for name in names],
        )
        if node.is_const():
            node.get_attr("value").t.name = node.output[0]
        return [Value(self.graph, name, operation.name) for name in node.output]


def _result_shapes(operation: Any, operands: Sequence[Value]) -> list[Any]:
    """Handlers need ranks, and TensorFlow loses them in a list whose elements' shape is not declared."""
    shapes = [x.shape for x in operation.outputs]
    if all(shape.rank is not None for shape in shapes):
        return shapes
    with tf.Graph().as_default() as graph, contextlib.suppress(ValueError):  # a branch may be meant for other shapes
        inputs = [
            tf.compat.v1.placeholder(tensor.dtype, static_shape(x))
            if not tensor.dtype.is_integer or (known := small_constant(x)) is None
            else tf.constant(known, tensor.dtype)
            for x, tensor in zip(operands, operation.inputs, strict=True)
        ]
        dtypes = [x.dtype for x in operation.outputs]
        again = graph.create_op(operation.type, inputs, dtypes, attrs=dict(operation.node_def.attr))
        return [shape.merge_with(x.shape) for shape, x in zip(shapes, again.outputs, strict=True)]
    return shapes


def _within(scope: str, item: Item) -> Item:
    return tf.nest.map_structure(lambda x: replace(x, scope=scope), item)

"""TensorFlow's side: the functions that a model calls, and what each of their results needs."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any
from unittest import mock

import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tf2onnx import tf_utils, tfonnx

from onnxcl.converters.control.frames import has_frames, without_frames

LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")


class Function:
    """A tf.Graph, with tf2onnx's reading of its `nodes` and `dtypes`."""

    def __init__(self, graph: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if has_frames(graph):
            graph, inputs, outputs = without_frames(graph, inputs, outputs)
        self.graph, self.inputs, self.outputs = graph, inputs, outputs
        self.folded: dict[str, NDArray[Any]] = tfonnx.compute_const_folding_using_tf(graph, None, [])[0]
        with mock.patch.object(tf_utils, "TF_IGNORED_NODE_ATTRS", {*tf_utils.TF_IGNORED_NODE_ATTRS, "branches"}):
            nodes, _, _, _, self.dtypes, _ = tfonnx.tensorflow_to_onnx(graph, {})
        self.nodes = {node.name: node for node in nodes}
        self._positions = {x.name: position for position, x in enumerate(inputs)}
        self._loops: dict[str, Loop] = {}
        self._branches: dict[str, list[Function]] = {}

    def position(self, tensor: Any) -> int | None:
        """Among the inputs, if it is one of them."""
        return self._positions.get(origin(tensor).name)

    def steps(self, results: Iterable[Any], given: Collection[str] = ()) -> list[tuple[Any, list[int]]]:
        """The operations that `results` need, in order, each with the outputs that are wanted of it."""
        wanted, steps = {x.name for x in results}, []
        for operation in reversed(self.graph.get_operations()):
            needed = [x for x in operation.outputs if x.name in wanted and x.name not in given]
            if outputs := [x.value_index for x in needed if x.name not in self.folded]:
                steps.append((operation, outputs))
                wanted.update(operation.inputs[position].name for position in self.operands(operation, outputs))
        return steps[::-1]

    def reads(self, results: Iterable[Any]) -> set[int]:
        """The positions of the inputs that `results` depend on."""
        names = (operation.outputs[0].name for operation, _ in self.steps(results))
        return {self._positions[name] for name in names if name in self._positions}

    def operands(self, operation: Any, outputs: Collection[int]) -> list[int]:
        """The positions of the operands that these outputs need. Loops carry much that only a gradient would read."""
        if operation.type in LOOPS:
            loop = self.loop(operation)
            return sorted(loop.needed({*outputs, *loop.tested}))
        if operation.type not in (*BRANCHES, *CALLS):
            return list(range(len(operation.inputs)))
        first = first_argument(operation)
        read = {n for callee in self.branches(operation) for n in callee.reads(callee.outputs[n] for n in outputs)}
        return [*range(first), *(first + position for position in sorted(read))]

    def loop(self, operation: Any) -> Loop:
        if operation.name not in self._loops:
            self._loops[operation.name] = Loop(operation)
        return self._loops[operation.name]

    def branches(self, operation: Any) -> list[Function]:
        """In the order in which they are tried. A plain call has one."""
        if operation.name not in self._branches:
            attributes = operation.node_def.attr
            single = [attributes[name].func for name in ("f", "then_branch", "else_branch") if name in attributes]
            shapes = [x.shape for x in operation.inputs[first_argument(operation) :]]
            names = [reference.name for reference in single or attributes["branches"].list.func]
            self._branches[operation.name] = [_load(operation.graph, name, shapes) for name in names]
        return self._branches[operation.name]


class Loop:
    """A While. Its operands, its outputs, and the inputs and outputs of its functions correspond by position."""

    def __init__(self, operation: Any) -> None:
        self.operation, graph = operation, operation.graph
        condition, body = (operation.get_attr(name).name for name in ("cond", "body"))
        self.invariants = _passed_on(_definition(graph, body))
        # A state's first value says nothing of the shapes that it has later.
        declared = operation.get_attr("output_shapes") or [None] * len(operation.inputs)
        self.shapes = [
            operation.inputs[position].shape if position in self.invariants else tf.TensorShape(shape)
            for position, shape in enumerate(declared)
        ]
        self.condition, self.body = _load(graph, condition, self.shapes), _load(graph, body, self.shapes)

    @cached_property
    def tested(self) -> set[int]:
        return self.condition.reads(self.condition.outputs)

    def needed(self, positions: Collection[int]) -> set[int]:
        """These states, and all that they depend on in any turn."""
        found = set(positions)
        while more := self.body.reads(self.body.outputs[position] for position in found) - found:
            found |= more
        return found


def first_argument(operation: Any) -> int:
    return 0 if operation.type in CALLS else 1


def origin(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _definition(graph: Any, name: str) -> Any:
    while name not in graph._functions:
        graph = graph.outer_graph
    return graph._functions[name].cached_definition


def _load(caller: Any, name: str, shapes: Sequence[Any]) -> Function:
    """With the shapes of this call. Freezing erases those that the function had for its variables."""
    definition = copy.deepcopy(_definition(caller, name))
    for position, shape in enumerate(shapes):
        attributes = definition.arg_attr[position].attr
        traced = next(iter(attributes["_output_shapes"].list.shape), None)
        merged = shape.merge_with(traced) if shape.is_compatible_with(traced) else shape
        attributes["_output_shapes"].list.CopyFrom(tf.compat.v1.AttrValue.ListValue(shape=[merged.as_proto()]))
    with caller.as_default():
        try:
            graph = function_def_to_graph(definition)
        except ValueError:  # a branch may be meant for other shapes
            graph = function_def_to_graph(_definition(caller, name))
    return Function(graph, graph.inputs, graph.outputs)


def _passed_on(definition: Any) -> set[int]:
    """The positions at which a function returns its own argument."""
    sources = {f"{node.name}:output:0": node.input[0] for node in definition.node_def if node.op == "Identity"}
    positions, signature = set(), definition.signature
    for position, (argument, result) in enumerate(zip(signature.input_arg, signature.output_arg, strict=True)):
        name = definition.ret[result.name]
        while name in sources:
            name = sources[name]
        if name == argument.name:
            positions.add(position)
    return positions

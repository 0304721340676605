"""TensorFlow 1's control flow is built again as TensorFlow 2's.

There, Enter and Exit lead into and out of a loop's frame, Switch and Merge open and close a branch, and a TensorArray
is a handle, with a number called its flow that orders the writes. The flow becomes the list itself.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops import cond_v2, control_flow_util_v2, list_ops, while_v2

from onnxcl.converters.failures import Refusal

_PASSING = ("Enter", "Switch", "NextIteration", "LoopCond", "Identity")
Values = dict[str, Any]  # the new tensors, by the names of the old
Guards = frozenset[tuple[str, int]]  # the conditions under which a tensor is computed, each with 1 for true


def has_frames(graph: Any) -> bool:
    return any(x.type in ("Switch", "Merge", "Enter", "TensorArrayV3") for x in graph.get_operations())


def without_frames(graph: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
    """A new graph, with its inputs and outputs."""
    no_extras = mock.patch.object(control_flow_util_v2, "output_all_intermediates", lambda: False)  # for gradients
    library, outer = tf.compat.v1.GraphDef(), graph
    while hasattr(outer, "outer_graph"):
        outer = outer.outer_graph
    library.library.function.extend(x.cached_definition for x in outer._functions.values())
    with tf.Graph().as_default() as rebuilt, no_extras:
        tf.import_graph_def(library, name="")
        values = {x.name: tf.compat.v1.placeholder(x.dtype, x.shape, x.op.name) for x in inputs}
        return rebuilt, list(values.values()), _Rebuilder(graph).build(outputs, dict(values))


@dataclass(eq=False)
class _Array:
    """Stands for a TensorArray's handle."""

    dtype: Any
    grows: bool
    is_uniform: bool


class _Changes(Exception):
    """A loop's states do not keep their shapes."""


class _Rebuilder:
    def __init__(self, graph: Any) -> None:
        self._enters, self._exits, self._merges = defaultdict(list), defaultdict(list), []
        self._guards: dict[str, Guards] = {}  # of operations and of tensors
        self._shapes: dict[_Array, Any] = {}  # of their elements
        for operation in graph.get_operations():
            self._note_guards(operation)
            if operation.type == "Enter":
                self._enters[operation.get_attr("frame_name")].append(operation)
            elif operation.type == "Exit":
                self._exits[_frame(operation)].append(operation)
            elif operation.type == "Merge" and not _is_loop_state(operation):
                self._merges.append(operation)

    def _note_guards(self, operation: Any) -> None:
        sources = [x for x in (*operation.inputs, *operation.control_inputs) if x.name in self._guards]
        guards = frozenset().union(*(self._guards[x.name] for x in sources))
        if operation.type == "Merge" and not _is_loop_state(operation):
            guards = guards.intersection(*(self._guards[x.name] for x in operation.inputs))
        self._guards[operation.name] = guards
        for side, tensor in enumerate(operation.outputs):
            opens_branch = operation.type == "Switch" and _source(operation.inputs[1]).op.type != "LoopCond"
            self._guards[tensor.name] = guards | {(operation.inputs[1].name, side)} if opens_branch else guards

    def build(self, tensors: Iterable[Any], values: Values) -> list[Any]:
        tensors = list(tensors)
        pending, started = tensors[::-1], set()
        while pending:
            operation = pending[-1].op
            if pending[-1].name in values:
                pending.pop()
            elif missing := [x for x in self._needs(operation, values) if x.name not in values]:
                if operation in started:
                    raise Refusal(operation.name, "it depends on itself, in a loop that tf.while_loop did not make")
                started.add(operation)
                pending += missing
            else:
                values |= self._results(operation, values)
                if pending[-1].name not in values:
                    raise Refusal(operation.name, f"its output {pending[-1].value_index} has no translation")
        return [values[x.name] for x in tensors]

    def _needs(self, operation: Any, values: Values) -> Sequence[Any]:
        if operation.type == "Exit":
            return [x.inputs[0] for x in self._enters[_frame(operation)]]
        if operation.type == "Merge":
            outside = [x for merge in self._group(operation, values) for x in self._region(merge)[1]]
            return [*outside, self._choice(operation)[0]]
        return list(operation.inputs[:1] if operation.type in _PASSING else operation.inputs)

    def _results(self, operation: Any, values: Values) -> Values:
        if operation.type == "Exit":
            return self._loop(_frame(operation), values)
        if operation.type == "Merge":
            return self._branch(self._group(operation, values), values)
        if operation.type in _PASSING:
            return {x.name: values[operation.inputs[0].name] for x in operation.outputs}
        operands = [values[x.name] for x in operation.inputs]
        with tf.name_scope(operation.name + "/"):
            if operation.type.startswith("TensorArray"):
                results = self._on_array(operation, *operands)
            else:
                attributes = {name: x for name, x in operation.node_def.attr.items() if not name.startswith("_")}
                dtypes, graph = [x.dtype for x in operation.outputs], tf.compat.v1.get_default_graph()
                results = graph.create_op(operation.type, operands, dtypes, attrs=attributes).outputs
        for old, new in zip(operation.outputs, results, strict=False):
            if isinstance(new, tf.Tensor) and new.dtype == old.dtype and new.shape.is_compatible_with(old.shape):
                new.set_shape(old.shape)
        return {old.name: new for old, new in zip(operation.outputs, results, strict=False)}

    def _loop(self, frame: bytes, values: Values) -> Values:
        merges = [x for enter in self._enters[frame] for x in enter.outputs[0].consumers() if _is_loop_state(x)]
        first, following = ([_input(x, kind) for x in merges] for kind in ("Enter", "NextIteration"))
        going = self._exits[frame][0].inputs[0].op.inputs[1]
        initial = self.build(first, values)
        shapes, array_shapes = [x.shape for x in initial], dict(self._shapes)

        def inside(tensors: Sequence[Any], states: Sequence[Any]) -> list[Any]:
            given = {merge.outputs[0].name: x for merge, x in zip(merges, states, strict=True)}
            return self.build(tensors, values | given)

        def body(*states: Any) -> list[Any]:
            results = inside(following, states)
            wider = [shape.most_specific_compatible_shape(x.shape) for shape, x in zip(shapes, results, strict=True)]
            if wider != shapes:
                shapes[:] = wider
                raise _Changes
            return results

        while True:
            try:
                finals = while_v2.while_loop(lambda *states: inside([going], states)[0], body, initial, shapes)
                break
            except _Changes:
                self._shapes = dict(array_shapes)
        by_merge = dict(zip(merges, tf.nest.flatten(finals), strict=True))
        return {x.outputs[0].name: by_merge[_source(x.inputs[0].op.inputs[0]).op] for x in self._exits[frame]}

    def _branch(self, merges: Sequence[Any], values: Values) -> Values:
        conditions, yes, no = zip(*map(self._choice, merges), strict=True)
        branches = [lambda side=side: self.build(side, dict(values)) for side in (yes, no)]
        results = tf.nest.flatten(cond_v2.cond_v2(values[conditions[0].name], *branches))
        return {merge.outputs[0].name: x for merge, x in zip(merges, results, strict=True)}

    def _choice(self, merge: Any) -> tuple[Any, Any, Any]:
        """The condition, and the results if it is true and if it is false."""
        for a, b in [merge.inputs, merge.inputs[::-1]] if len(merge.inputs) == 2 else []:
            for name, is_true in sorted(self._guards[a.name] - self._guards[b.name]):
                return merge.graph.get_tensor_by_name(name), *((a, b) if is_true else (b, a))
        raise Refusal(merge.name, "it does not join the two branches of a tf.cond")

    def _region(self, merge: Any) -> tuple[set[str], list[Any]]:
        """The names of what its branches compute, and the tensors that they read from outside."""
        seen, inside, outside, pending = set(), set(), [], list(merge.inputs)
        while pending:
            if (tensor := pending.pop()).name not in seen:
                seen.add(tensor.name)
                if self._guards[tensor.name] <= self._guards[merge.name]:
                    outside.append(tensor)
                elif tensor.op.type == "Exit":  # Grappler may have taken the guard off some of the loop's states
                    pending += (x.inputs[0] for x in self._enters[_frame(tensor.op)])
                    inside.add(tensor.op.inputs[0].op.inputs[1].name)
                else:
                    pending += tensor.op.inputs
                    inside |= {tensor.op.name} if tensor.op.type not in (*_PASSING, "Const") else set()
        return inside, outside

    def _group(self, merge: Any, values: Values) -> list[Any]:
        """Those that share work with it, which only results of the same tf.cond can."""
        inside, guards = self._region(merge)[0], self._guards
        peers = (x for x in self._merges if guards[x.name] == guards[merge.name] and x.outputs[0].name not in values)
        return [merge, *(x for x in peers if x is not merge and inside & self._region(x)[0])]

    def _on_array(self, operation: Any, array: Any, *operands: Any) -> Sequence[Any]:
        kind, attribute = operation.type.removeprefix("TensorArray"), operation.get_attr
        if kind == "V3":
            size, shape = array, tf.TensorShape(attribute("element_shape"))
            array = _Array(attribute("dtype"), attribute("dynamic_size"), attribute("identical_element_shapes"))
            self._shapes[array] = shape
            return array, list_ops.tensor_list_reserve(shape, size, array.dtype)
        if kind not in ("WriteV3", "ScatterV3", "SplitV3", "ReadV3", "GatherV3", "ConcatV3", "SizeV3"):
            raise Refusal(operation.name, "it has no translation")
        *arguments, items = operands
        # Before TensorFlow 1.5 no array said that it is uniform, but one that is unstacked into a loop's input is.
        is_unstacked = kind == "ScatterV3" and _source(operation.inputs[-1]).op.type == "TensorArrayV3"
        if kind in ("WriteV3", "ScatterV3") and (array.is_uniform or is_unstacked):
            self._shapes[array] = self._shapes[array].merge_with(arguments[1].shape[kind.count("Scatter") :])
        shape = self._shapes[array]
        match kind:
            case "WriteV3":
                return [list_ops.tensor_list_set_item(items, *arguments, resize_if_index_out_of_bounds=array.grows)]
            case "ScatterV3":
                return [list_ops.tensor_list_scatter(*arguments[::-1], input_handle=items)]
            case "SplitV3":
                return [list_ops.tensor_list_split(arguments[0], shape, arguments[1])]
            case "ReadV3":
                return [list_ops.tensor_list_get_item(items, *arguments, array.dtype, shape)]
            case "GatherV3":
                return [list_ops.tensor_list_gather(items, *arguments, array.dtype, shape)]
            case "ConcatV3":
                return [list_ops.tensor_list_concat(items, array.dtype, shape)]
        return [list_ops.tensor_list_length(items)]


def _source(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _is_loop_state(operation: Any) -> bool:
    return operation.type == "Merge" and any(x.op.type == "NextIteration" for x in operation.inputs)


def _input(merge: Any, kind: str) -> Any:
    return next(x for x in merge.inputs if _source(x).op.type == kind)


def _frame(exit_: Any) -> bytes:
    merge = _source(_source(exit_.inputs[0]).op.inputs[0]).op
    return bytes(_source(_input(merge, "Enter")).op.get_attr("frame_name"))

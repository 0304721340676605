"""If-conversion: both sides of a branch on data are traced, and the condition selects results and assignments."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import SimpleNamespace
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from tensorflow.python.autograph.operators import conditional_expressions, control_flow, logical
from tensorflow.python.ops import control_flow_case, gen_array_ops
from tensorflow.python.ops import gen_resource_variable_ops as variable_operations

from onnxcl.converters.pure.unbinding import value_spec
from onnxcl.errors import UnsupportedError
from onnxcl.graph.graph import in_order

_ASSIGNMENTS: dict[str, Callable[[Any, Any], Any]] = {
    "assign_variable_op": lambda old, value: value,
    "assign_add_variable_op": tf.add,
    "assign_sub_variable_op": tf.subtract,
}
_ASSIGN = variable_operations.assign_variable_op


@contextlib.contextmanager
def selecting_branches(is_wanted: Callable[[], bool]) -> Iterator[None]:
    """For a `cond` or a `switch` in the graph that is being traced. One on sizes stays, since compiling decides it."""
    graph = tf.compat.v1.get_default_graph()
    conditions: list[Any] = []  # for each branch that the trace is in, whether it and those around it are taken

    def is_here() -> bool:
        return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is graph

    def guarded(name: str) -> Callable[..., Any]:
        unguarded = getattr(variable_operations, name)

        def assign(handle: Any, value: Any, *arguments: Any, **keywords: Any) -> Any:
            if not (conditions and is_here()):
                return unguarded(handle, value, *arguments, **keywords)
            old = variable_operations.read_variable_op(handle, value_spec(graph.capture(handle)).dtype)
            return _ASSIGN(handle, tf.where(conditions[-1], _ASSIGNMENTS[name](old, value), old))

        return assign

    def in_range(module: Any, name: str) -> Any:
        """The indices of a side that is not taken may be anything."""
        unguarded = getattr(module, name)

        def gather(table: Any, indices: Any, *arguments: Any, **keywords: Any) -> Any:
            if conditions and is_here() and tf.is_symbolic_tensor(indices) and depends_on_data(indices):
                indices = tf.where(conditions[-1], indices, tf.zeros_like(indices))
            return unguarded(table, indices, *arguments, **keywords)

        return mock.patch.object(module, name, gather)

    def side(condition: Any, function: Callable[[], Any]) -> Any:
        conditions.append(condition & conditions[-1] if conditions else condition)
        start = len(graph.get_operations())
        try:
            result = function()
        finally:
            conditions.pop()
        for operation in graph.get_operations()[start:]:
            if operation.type == "StatefulPartitionedCall":  # whose assignments are not guarded
                raise UnsupportedError(f"A branch on data calls the saved function '{operation.name}'. Move it out.")
        return result

    def is_selected(choice: Any) -> bool:
        return is_here() and is_wanted() and tf.is_symbolic_tensor(choice) and depends_on_data(choice)

    def selected(condition: Any, first: Any, second: Any) -> Any:
        return tf.nest.map_structure(lambda a, b: _selected(condition, a, b), first, second, check_types=False)

    def cond(
        original: Callable[..., Any], pred: Any, true_fn: Any = None, false_fn: Any = None, *rest: Any, **named: Any
    ) -> Any:
        if not is_selected(pred := _read(pred)):
            return original(pred, true_fn, false_fn, *rest, **named)
        condition = tf.reshape(tf.cast(pred, tf.bool), ())
        return selected(condition, side(condition, true_fn), side(~condition, false_fn))

    def switch_case(
        original: Callable[..., Any], branch_index: Any, branch_fns: Any, default: Any = None, name: str = "switch_case"
    ) -> Any:
        if not is_selected(index := _read(branch_index)):
            return original(index, branch_fns, default, name)
        numbered = dict(enumerate(branch_fns) if next(map(callable, branch_fns)) else branch_fns)
        default = default or numbered.pop(max(numbered))
        is_other, results = tf.constant(True), []
        for number, function in numbered.items():
            condition = tf.equal(index, number)
            is_other &= ~condition
            results.append((condition, side(condition, function)))
        return reduce(lambda rest, taken: selected(taken[0], taken[1], rest), results, side(is_other, default))

    assignments: dict[str, Any] = {name: guarded(name) for name in _ASSIGNMENTS}
    smart = tf.__internal__.smart_cond
    # Python's `if` and `tf.case` call `cond` through its module. So does TensorFlow elsewhere, which is left alone.
    module = SimpleNamespace(cond=partial(cond, control_flow.tf_cond.cond))
    with (
        mock.patch.object(control_flow, "tf_cond", module),
        mock.patch.object(conditional_expressions, "tf_cond", module),
        mock.patch.object(logical, "tf_cond", module),
        mock.patch.object(control_flow_case, "cond", module),
        mock.patch.object(tf, "cond", partial(cond, tf.cond)),
        mock.patch.object(tf, "switch_case", partial(switch_case, tf.switch_case)),
        mock.patch.object(smart, "smart_cond", partial(cond, smart.smart_cond)),
        mock.patch.multiple(variable_operations, **assignments),
        in_range(gen_array_ops, "gather_v2"),
        in_range(gen_array_ops, "gather_nd"),
        in_range(variable_operations, "resource_gather"),
        in_range(variable_operations, "resource_gather_nd"),
    ):
        yield


def depends_on_data(tensor: Any) -> bool:
    def operands(operation: Any) -> list[Any]:
        return [] if operation.type in ("Shape", "ShapeN", "Size", "Rank") else [x.op for x in operation.inputs]

    return any(operation.type == "Placeholder" for operation in in_order([tensor.op], operands))


def _read(value: Any) -> Any:
    value = value.value if isinstance(value, keras.Variable) else value
    return tf.convert_to_tensor(value) if isinstance(value, tf.Variable) else value


def _selected(condition: Any, first: Any, second: Any) -> Any:
    if first is None or isinstance(first, tf.Operation):
        return first
    first, second = tf.convert_to_tensor(first), tf.convert_to_tensor(second)
    if not first.shape.is_compatible_with(second.shape):
        raise UnsupportedError(
            f"The sides of a branch on data have the shapes {first.shape} and {second.shape}. Give them the same."
        )
    # Open sizes that turn out to differ are then an error, where `where` alone would broadcast them.
    return tf.where(condition, first, tf.reshape(second, tf.shape(first)))

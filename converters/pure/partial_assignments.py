"""A change to part of a variable is traced as an assignment to all of it, which a pure function can return."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops import gen_array_ops, gen_resource_variable_ops, gen_state_ops

from onnxcl.converters.pure.unbinding import value_spec

_SCATTERS = ("update", "add", "sub", "min", "max")


@contextlib.contextmanager
def assigning_wholes() -> Iterator[None]:
    """For the graph that is being traced."""
    graph = tf.compat.v1.get_default_graph()

    def redirected(original: Callable[..., Any], change: Callable[..., Any]) -> Callable[..., Any]:
        def assign(ref: Any, *arguments: Any, name: str | None = None, **keywords: Any) -> Any:
            if tf.executing_eagerly() or tf.compat.v1.get_default_graph() is not graph:
                return original(ref, *arguments, name=name, **keywords)
            old = gen_resource_variable_ops.read_variable_op(ref, value_spec(graph.capture(ref)).dtype)
            return gen_resource_variable_ops.assign_variable_op(ref, change(old, *arguments, **keywords))

        return assign

    changes: list[tuple[Any, str, Callable[..., Any]]] = [(gen_array_ops, "resource_strided_slice_assign", _with_slice)]
    for kind in _SCATTERS:
        scatter = getattr(tf, f"tensor_scatter_nd_{kind}")
        changes.append((gen_state_ops, f"resource_scatter_nd_{kind}", scatter))
        changes.append((gen_resource_variable_ops, f"resource_scatter_{kind}", partial(_with_rows, scatter)))
    with contextlib.ExitStack() as stack:
        for module, name, change in changes:
            stack.enter_context(mock.patch.object(module, name, redirected(getattr(module, name), change)))
        yield


def _with_rows(scatter: Callable[..., Any], old: Any, indices: Any, updates: Any) -> Any:
    shape = tf.concat([tf.shape(indices), tf.shape(old)[1:]], 0)
    return scatter(old, tf.expand_dims(indices, -1), tf.broadcast_to(updates, shape))


def _with_slice(old: Any, value: Any, **bounds: Any) -> Any:
    places = tf.strided_slice(tf.reshape(tf.range(tf.size(old)), tf.shape(old)), **bounds)
    updates = tf.reshape(tf.broadcast_to(value, tf.shape(places)), [-1])
    flat = tf.tensor_scatter_nd_update(tf.reshape(old, [-1]), tf.reshape(places, [-1, 1]), updates)
    return tf.reshape(flat, tf.shape(old))

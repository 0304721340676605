"""Building the subgraphs of Loop and If. What crosses their borders is a tensor, or a nest of them such as a list."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tf2onnx import utils

from onnxcl.converters.handlers.values import Value

_SMALL = 64  # elements of an axis, a shape or a table of paddings, which some translations need as a constant

Item = Any


def subgraph(parent: Any) -> Any:
    graph = parent.create_new_graph_with_same_config()
    graph.parent_graph = parent
    return graph


def static_shape(x: Value) -> Any:
    return tf.TensorShape(None if x.graph.get_shape(x.name) is None else x.shape)


def small_constant(x: Value) -> NDArray[Any] | None:
    shape = static_shape(x)
    return x.known if shape.is_fully_defined() and shape.num_elements() <= _SMALL else None


def copied(x: Value, shape: Any = None, name: str | None = None) -> Value:
    """Under a new name, and with whatever more `shape` knows."""
    ours, shape = static_shape(x), tf.TensorShape(shape)
    shape = ours.merge_with(shape) if ours.is_compatible_with(shape) else shape
    kinds = {"shapes": [listed(shape)], "dtypes": [x.graph.get_dtype(x.name)]}
    node = x.graph.make_node("Identity", [x.name], outputs=name and [name], op_name_scope=x.scope, **kinds)
    return Value(x.graph, node.output[0], x.scope)


def captured(graph: Any, item: Item) -> Item:
    """Values of the parent, for use in `graph`. Either side may then replace its nodes without the other's knowing."""

    def capture(x: Value) -> Value:
        if (known := small_constant(x)) is not None:
            return Value(graph, x.name, x.scope).constant(known, known.dtype)
        return copied(Value(graph, copied(x).name, x.scope))

    return tf.nest.map_structure(capture, item)


def parameter(graph: Any, scope: str, dtype: Any, shape: Any) -> Value:
    name = utils.make_name(scope)
    graph.add_graph_input(name, dtype, listed(tf.TensorShape(shape)))
    return Value(graph, name, scope)


def controlled(
    operator: str, inputs: Sequence[Value | None], kinds: Sequence[tuple[Any, Any]], **graphs: Any
) -> list[Value]:
    """The results of a Loop or an If, whose types and shapes are `kinds`."""
    first = next(x for x in inputs if x is not None)
    node = first.graph.make_node(
        operator,
        ["" if x is None else x.name for x in inputs],
        output_count=len(kinds),
        op_name_scope=first.scope,
        dtypes=[dtype for dtype, _ in kinds],
        shapes=[listed(shape) for _, shape in kinds],
        branches=graphs,
    )
    return [Value(first.graph, name, first.scope) for name in node.output]


def truth(x: Value) -> Value:
    """As TensorFlow takes a condition: a tensor that is no scalar is true unless it is empty."""
    return x.apply("Size") > 0 if static_shape(x).rank else x.cast(np.bool_)


def listed(shape: Any) -> list[int] | None:
    """As tf2onnx writes a shape."""
    return None if shape.rank is None else [-1 if size is None else size for size in shape]

"""A traced function becomes a graph without state: its variables are inputs, and their new values are outputs."""

import graphlib
from collections.abc import Callable, Collection, Mapping
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import convert_to_constants
from tensorflow.python.ops import handle_data_util

from onnxcl.errors import ConversionError

_NO_CONTENTS = tf.make_tensor_proto(0)  # for constants that become placeholders again, and would take gigabytes
MARK = "onnxcl_tape_"  # begins the name of a node that `marks.py` has inserted
_ASSIGNMENTS = {"AssignVariableOp": "Identity", "AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}


def value_spec(tensor: Any) -> Any:
    """The type and shape of a tensor, or of the variable that it is the handle of."""
    if tensor.dtype != tf.resource:
        return tf.TensorSpec(tensor.shape, tensor.dtype)
    (held,) = handle_data_util.get_resource_handle_data(tensor).shape_and_type
    return tf.TensorSpec(tf.TensorShape(held.shape), held.dtype)


def unbind(function: Any, variables: Collection[Any], prepare: Callable[[Any], None]) -> tuple[Any, dict[str, str]]:
    """A GraphDef in which the `variables`' handles are placeholders for values, and the last values assigned.

    `prepare` may change the GraphDef first.
    """
    handles = {tensor.op.name: value_spec(tensor) for tensor in variables}
    data = _Inlined(function, handles, prepare)
    roots = {name: name for name in handles}  # the variable that each handle stands for
    marks: dict[str, tuple[str, ...]] = dict.fromkeys(handles, ())  # that the handle has passed
    order = nodes_in_order(data.graph_def)
    for node in order:
        if node.op == "Identity" and node.attr["T"].type == tf.resource and node.input[0] in roots:
            roots[node.name] = roots[node.input[0]]
            marks[node.name] = (*marks[node.input[0]], *[node.name] * node.name.startswith(MARK))
    with mock.patch.object(convert_to_constants.tensor_util, "make_tensor_proto", lambda *_: _NO_CONTENTS):
        graph = convert_to_constants._replace_variables_by_constants(data)[0]
    nodes = {node.name: node for node in graph.node}
    latest: dict[str, str] = {}
    copies: dict[tuple[str, str], str] = {}

    def value_of(handle: str) -> str:
        """No gradient goes back through an assignment. The marks of a handle go to each of its values."""
        root = roots[handle]
        value = latest.get(root, root)
        for stem in (*[f"{value}/assigned"] * (root in latest), *marks[handle]):
            if (stem, value) not in copies:
                operation = "Identity" if stem in marks[handle] else "StopGradient"
                copy = graph.node.add(name=f"{stem}/{len(copies)}", op=operation, input=[value])
                copy.attr["T"].type = handles[root].dtype.as_datatype_enum
                copies[stem, value] = copy.name
            value = copies[stem, value]
        return value

    for node in (nodes[node.name] for node in order):
        # The edges that order reads and writes have done their job. The others only keep assertions alive.
        sources = [name for name in node.input if not name.startswith("^")]
        node.input[:] = [value_of(name) if name in roots else name for name in sources]
        if node.name in handles:
            as_placeholder(node, handles[node.name])
        elif node.op in _ASSIGNMENTS and sources[0] in roots:
            latest[roots[sources[0]]] = node.name
            if node.op == "AssignVariableOp":
                del node.input[0]
            node.op = _ASSIGNMENTS[node.op]
            node.ClearField("attr")
            node.attr["T"].type = handles[roots[sources[0]]].dtype.as_datatype_enum
    for node in (*graph.node, *(node for body in _called(graph) for node in body.node_def)):
        if node.op in _ASSIGNMENTS or node.op.startswith(
            ("ResourceScatter", "ResourceApply", "ResourceStrided", "Rng")
        ):
            raise ConversionError(
                f"The operation {node.op} at '{node.name}' changes a variable in part, in a loop or in a branch.\n"
                "Assign to the whole variable, outside loops and branches."
            )
    return graph, latest


def as_placeholder(node: Any, spec: Any) -> None:
    node.op = "Placeholder"
    node.ClearField("attr")
    node.attr["dtype"].type = spec.dtype.as_datatype_enum
    node.attr["shape"].shape.CopyFrom(spec.shape.as_proto())


class _Inlined(convert_to_constants._FunctionConverterData):  # type: ignore[misc]
    """TensorFlow's freezer retypes reads, loops and branches. It gets zeros, since the constants are not kept."""

    def __init__(self, function: Any, handles: Mapping[str, Any], prepare: Callable[[Any], None]) -> None:
        graph = function.graph.as_graph_def()
        prepare(graph)
        for holder in (*graph.node, *graph.library.function, *(n for f in graph.library.function for n in f.node_def)):
            for marker in ("_XlaMustCompile", "_noinline", "_lower_using_switch_merge"):
                if marker in holder.attr:
                    del holder.attr[marker]
        function.graph.as_graph_def = lambda: graph  # the freezer has no argument for the graph to start from
        self._handles = handles
        try:
            super().__init__(function, lower_control_flow=False, aggressive_inlining=True)
        finally:
            del function.graph.as_graph_def

    def _build_tensor_data(self) -> None:
        for index, (name, spec) in enumerate(self._handles.items()):
            zeros = np.zeros(spec.shape, spec.dtype.as_numpy_dtype)
            self._tensor_data[name] = convert_to_constants._TensorData(zeros, spec.dtype.as_datatype_enum, index)


def nodes_in_order(graph: Any) -> list[Any]:
    nodes = {node.name: node for node in graph.node}
    sources = {node.name: [name.lstrip("^").split(":")[0] for name in node.input] for node in graph.node}
    return [nodes[name] for name in graphlib.TopologicalSorter(sources).static_order()]


def _called(graph: Any) -> list[Any]:
    """The library also keeps the functions that were inlined."""
    library = {body.signature.name: body for body in graph.library.function}
    called, pending = [], list(graph.node)
    while pending:
        for attribute in pending.pop().attr.values():
            for reference in (attribute.func, *attribute.list.func):
                if (body := library.pop(reference.name, None)) is not None:
                    called.append(body)
                    pending.extend(body.node_def)
    return called

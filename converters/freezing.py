"""A traced function becomes one self-contained GraphDef: calls inlined, variables and captures turned to constants."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.framework import convert_to_constants
from tf2onnx import tf_loader

from onnxcl.converters.failures import explained
from onnxcl.converters.tracing import Traced
from onnxcl.errors import ConversionError

# Grappler and tf2onnx each copy every constant many times: over 12 GB for VGG16. Weights above this size go round
# them. Smaller ones stay, so that batch norm can fold into them and recurrent layers can be recognised.
_LARGE_WEIGHT_BYTES = 16_000_000
_PROTOBUF_LIMIT_BYTES = 2**31 - 1

_CHANGES_STATE = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "RngReadAndSkip")


@dataclass(frozen=True)
class Frozen:
    graph: Any  # a GraphDef
    inputs: dict[str, str]  # TensorFlow's tensor by the user's name
    outputs: dict[str, str]
    large_weights: dict[str, NDArray[Any]]  # the values of the placeholders that stand in for them


def freeze(traced: Traced) -> Frozen:
    function = traced.function
    inputs = dict(zip(traced.inputs, (tensor.name for tensor in function.inputs), strict=False))
    outputs = dict(zip(traced.outputs, (tensor.name for tensor in function.outputs), strict=True))
    with explained(f"Cannot freeze '{traced.name}'"):
        graph = function.graph.as_graph_def()
        _drop_idle_assignments(function, graph)
        _refuse_state(graph)
        _refuse_oversize(function)
        _allow_inlining(graph)
        graph = _replace_variables(function, graph)
        large_weights = _detach_large_weights(graph)
        with tf.Graph().as_default():
            graph = tf_loader.tf_optimize([*inputs.values(), *large_weights], list(outputs.values()), graph)
    return Frozen(graph, inputs, outputs, large_weights)


def all_nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def _drop_idle_assignments(function: Any, graph: Any) -> None:
    """Some of Keras's augmentations advance their seed even in inference, where no output depends on it."""
    needed, waiting = set(), [tensor.op for tensor in function.outputs]
    while waiting:
        if (operation := waiting.pop()).name not in needed:
            needed.add(operation.name)
            waiting += [tensor.op for tensor in operation.inputs]
    handles = {tensor.op.name for tensor in function.inputs}
    for node in graph.node:
        if node.op == "AssignVariableOp" and node.input[0] in handles - needed:
            node.op = "NoOp"
            node.ClearField("input")
            node.ClearField("attr")


def _refuse_state(graph: Any) -> None:
    """Such an export would be right on its first call only, which a comparison could miss."""
    for node in all_nodes(graph):
        if node.op in _CHANGES_STATE or node.op.startswith("ResourceScatter"):
            raise ConversionError(
                f"The operation {node.op} at '{node.name}' changes a variable, and an ONNX model has no state.\n"
                "Pass the state as an input and an output, and call layers with training=False and stateful=False."
            )
        if node.op.startswith("LookupTable"):
            raise ConversionError(
                f"The operation {node.op} at '{node.name}' reads a lookup table, which onnxcl cannot export.\n"
                "Do the lookup before the model, and pass its result as an input."
            )


def _refuse_oversize(function: Any) -> None:
    size = sum(variable.shape.num_elements() * variable.dtype.size for variable in function.variables)
    if size > _PROTOBUF_LIMIT_BYTES:
        raise ConversionError(f"The weights take {size / 1e9:.1f} GB; an ONNX file holds 2.1. Export it in parts.")


def _allow_inlining(graph: Any) -> None:
    """Keras wraps grouped convolutions in `jit_compile`, and TensorFlow never inlines a call that is marked so.

    The last marker would have it take a Case apart while it inlines.
    """
    for holder in (*all_nodes(graph), *graph.library.function):
        for marker in ("_XlaMustCompile", "_noinline", "_lower_using_switch_merge"):
            if marker in holder.attr:
                del holder.attr[marker]


def _replace_variables(function: Any, graph: Any) -> Any:
    # The two steps of convert_variables_to_constants_v2, without its third, which loads every weight into yet another
    # function. It has no argument for the graph to start from, hence the patch.
    with mock.patch.object(function.graph, "as_graph_def", return_value=graph):
        data = convert_to_constants._FunctionConverterDataInEager(
            function, lower_control_flow=False, aggressive_inlining=True
        )
    return convert_to_constants._replace_variables_by_constants(data)[0]


def _detach_large_weights(graph: Any) -> dict[str, NDArray[Any]]:
    weights = {}
    for node in graph.node:
        if node.op == "Const" and node.attr["value"].tensor.ByteSize() > _LARGE_WEIGHT_BYTES:
            weights[f"{node.name}:0"] = tf.make_ndarray(node.attr["value"].tensor)
            node.op = "Placeholder"
            node.attr["shape"].shape.CopyFrom(node.attr["value"].tensor.tensor_shape)
            del node.attr["value"]
    return weights

"""A traced function becomes one self-contained GraphDef: calls inlined, variables and captures turned to constants."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.framework import convert_to_constants
from tf2onnx import tf_loader

from onnxcl.converters.failures import explained
from onnxcl.converters.graphs.tracing import Traced
from onnxcl.errors import ConversionError

# Grappler and tf2onnx each copy every constant many times: over 12 GB for VGG16. Weights above this size go round
# them. Smaller ones stay, so that batch norm can fold into them and recurrent layers can be recognised.
_LARGE_WEIGHT_BYTES = 16_000_000
_PROTOBUF_LIMIT_BYTES = 2**31 - 1

_CALL = "StatefulPartitionedCall"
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


def casts_to_unsigned(frozen: Frozen) -> bool:
    casts = (node.attr for node in all_nodes(frozen.graph) if node.op == "Cast")
    return any(tf.as_dtype(x["SrcT"].type).is_floating and tf.as_dtype(x["DstT"].type).is_unsigned for x in casts)


def _drop_idle_assignments(function: Any, graph: Any) -> None:
    """Keras's augmentations and recurrent dropout advance their seeds even in inference, where no output needs them."""
    library = {body.signature.name: body for body in graph.library.function}
    calls = Counter(node.attr["f"].func.name for node in all_nodes(graph) if node.op == _CALL)

    def callee(node: Any) -> tuple[Any, list[tuple[str, str]]]:
        """The function, and each of its parameters with its argument."""
        body = library[node.attr["f"].func.name]
        return body, list(zip((x.name for x in body.signature.input_arg), node.input, strict=False))

    def needed(nodes: Iterable[Any], results: Iterable[str]) -> set[str]:
        by_name, found, waiting = {node.name: node for node in nodes}, set(), list(results)
        while waiting:
            if (name := waiting.pop().split(":")[0]) not in found:
                found.add(name)
                if (node := by_name.get(name)) is not None and node.op == _CALL:
                    body, bindings = callee(node)
                    inside = needed(body.node_def, body.ret.values())
                    waiting += [argument for parameter, argument in bindings if parameter in inside]
                elif node is not None:
                    waiting += node.input
        return found

    def drop(nodes: Iterable[Any], idle: set[str]) -> None:
        for node in nodes:
            if node.op == "AssignVariableOp" and node.input[0] in idle:
                node.op = "NoOp"
                node.ClearField("input")
                node.ClearField("attr")
            elif node.op == _CALL and calls[node.attr["f"].func.name] == 1:  # another call may pass other variables
                body, bindings = callee(node)
                drop(body.node_def, {parameter for parameter, argument in bindings if argument in idle})

    handles = {tensor.op.name for tensor in function.inputs}
    drop(graph.node, handles - needed(graph.node, (tensor.name for tensor in function.outputs)))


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

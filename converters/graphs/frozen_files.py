"""Reading a frozen graph, whose file does not say which tensors are its inputs and outputs."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from onnxcl.converters.failures import explained
from onnxcl.errors import ConversionError

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_NO_RESULTS = ("Const", "Placeholder", "PlaceholderWithDefault", *_VARIABLES)


@dataclass(frozen=True)
class GraphFile:
    name: str
    graph: Any  # a GraphDef, with only what the outputs need
    inputs: dict[str, Any]  # tf.TensorSpec by TensorFlow's name for the tensor
    outputs: list[str]

    def __call__(self, *tensors: Any) -> Any:
        if not any(node.op == "Enter" for node in self.graph.node):
            return self._imported(*tensors)
        # A tf.function would chain the stateful operations together, across the borders of TensorFlow 1's loops.
        return tf.compat.v1.wrap_function(self._imported, list(map(tf.TensorSpec.from_tensor, tensors)))(*tensors)

    def _imported(self, *tensors: Any) -> Any:
        feed = dict(zip(self.inputs, tensors, strict=True))
        return tf.import_graph_def(self.graph, feed, self.outputs, name="")


def plain_name(tensor: str) -> str:
    return tensor.removesuffix(":0")


def read_graph(path: Path, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> GraphFile:
    """Unless they are named, the outputs are what nothing reads, and the inputs are the placeholders behind them."""
    with explained(f"'{path}' is not a frozen graph, or is damaged", "If it is ONNX, give it the suffix .onnx."):
        definition = tf.compat.v1.GraphDef.FromString(path.read_bytes())
        for node in definition.node:
            node.ClearField("device")  # the machine that wrote it may have had a GPU
            node.attr.pop("_class", None)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(definition, name="")
    results = _loose_ends(graph) if outputs is None else _find(graph, outputs)
    if not results:
        raise ConversionError(f"'{path}' is not a frozen graph: it has no outputs. If it is ONNX, name it .onnx.")
    named = _find(graph, inputs or [])
    needed = _needed(results, named)
    if variables := [operation.name for operation in needed if operation.type in _VARIABLES]:
        raise ConversionError(
            f"'{path}' is not frozen: it lacks the value of the variable '{variables[0]}'.\n"
            "Freeze it with convert_variables_to_constants, or save a SavedModel."
        )
    placeholders = [x.outputs[0] for x in graph.get_operations() if x in needed and x.type == "Placeholder"]
    specs = {x.name: tf.TensorSpec(x.shape, x.dtype, plain_name(x.name)) for x in (*named, *placeholders)}
    for node in definition.node:
        if node.op == "PlaceholderWithDefault":  # one that was named is replaced when the graph is called
            dtype = node.attr["dtype"].type
            node.op = "Identity"
            node.ClearField("attr")
            node.attr["T"].type = dtype
    ends = [tensor.op.name for tensor in (*results, *named)]
    kept = tf.compat.v1.graph_util.extract_sub_graph(definition, ends)
    return GraphFile(path.stem, kept, specs, [tensor.name for tensor in results])


def _loose_ends(graph: Any) -> list[Any]:
    operations = graph.get_operations()
    awaited = {before for operation in operations for before in operation.control_inputs}
    return [
        operation.outputs[0]
        for operation in operations
        if operation.outputs and operation.type not in _NO_RESULTS and operation not in awaited
        if not any(tensor.consumers() for tensor in operation.outputs)
    ]


def _find(graph: Any, names: Sequence[str]) -> list[Any]:
    tensors = {plain_name(x.name): x for operation in graph.get_operations() for x in operation.outputs}
    wanted = [plain_name(str(name)) for name in ([names] if isinstance(names, str) else names)]
    for name in wanted:
        if name not in tensors:
            guess = "".join(f" Did you mean '{close}'?" for close in difflib.get_close_matches(name, tensors, 1))
            raise ConversionError(f"The graph has no tensor '{name}'.{guess}")
    return [tensors[name] for name in wanted]


def _needed(results: Sequence[Any], given: Sequence[Any]) -> set[Any]:
    cut = {tensor.name for tensor in given}
    needed, waiting = set(), [tensor.op for tensor in results if tensor.name not in cut]
    while waiting:
        if (operation := waiting.pop()) not in needed:
            needed.add(operation)
            waiting += [*(x.op for x in operation.inputs if x.name not in cut), *operation.control_inputs]
    return needed

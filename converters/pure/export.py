"""A traced function becomes a pure ONNX function of its arguments and variables, with the same gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import onnx
import tensorflow as tf
from onnx import helper
from tf2onnx import tf_loader, tf_utils
from tf2onnx.graph import Graph

from onnxcl.converters.check.validation import check_structure
from onnxcl.converters.corrections.rewriters import FOR_TRAINING
from onnxcl.converters.failures import explained
from onnxcl.converters.graphs.freezing import Frozen, all_nodes
from onnxcl.converters.handlers import HANDLERS
from onnxcl.converters.pure.host import HostPart
from onnxcl.converters.pure.marks import insert_marks, protect_marks, target_name, translate_mark
from onnxcl.converters.pure.merging import merge_duplicates
from onnxcl.converters.pure.random_crops import gather_random_windows
from onnxcl.converters.pure.tapes import Derivative, Recording, carries_gradient, is_custom_rule
from onnxcl.converters.pure.unbinding import as_placeholder, unbind, value_spec
from onnxcl.converters.translation import more_types, translate
from onnxcl.errors import ConversionError
from onnxcl.metadata import STOP_GRADIENT

_METADATA_IR_VERSION = 10  # the first in which a node has metadata

_FETCH = "onnxcl_fetch_"
_STRAIGHT_THROUGH = ("FakeQuant", "QuantizeAndDequantize")  # they round, but TensorFlow gives them a slope
_UNSEEDED = (
    *("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomShuffle"),
    *("Multinomial", "RandomGamma", "RandomPoissonV2"),
)


@dataclass(frozen=True)
class Pure:
    function: Any  # the concrete function that `model` stands for
    model: onnx.ModelProto
    inputs: Sequence[str | None]  # for each of the function's inputs, captured ones included; None is a constant
    outputs: Sequence[str]
    updates: Mapping[str, str]  # for each variable that changes, the output that holds its next value
    altered_gradient: str | None  # an operation whose gradient in TensorFlow is not the model's
    host: HostPart | None = None  # whose results are further inputs of the model

    def refuse_altered_gradient(self) -> None:
        _refuse_altered(self.altered_gradient)


def export_pure(
    function: Any, inputs: Sequence[str | None], derivatives: Sequence[Derivative] = (), host: HostPart | None = None
) -> Pure:
    """Call it inside `quiet_tensorflow`. The names in `inputs` become those of the model's inputs.

    As in the trace, the gradients of `derivatives` are stand-ins, until `marks.with_gradients`.
    """
    given = {name: x for name, x in zip(inputs, function.inputs, strict=True) if name is not None}
    named = {name: x for name, x in given.items() if x.dtype != tf.string}
    with explained("TensorFlow cannot prepare the function for export"):
        variables = [x for x in named.values() if x.dtype == tf.resource]
        graph, latest = unbind(function, variables, lambda graph: insert_marks(graph, derivatives))
        _settle_captures(graph, function, inputs)
        updates = {name: f"{name}.next" for name, tensor in named.items() if tensor.op.name in latest}
        sources = {f"output.{index}": tensor for index, tensor in enumerate(function.outputs)}
        outputs = list(sources)
        sources |= {target_name(tape): derivative.target for tape, derivative in enumerate(derivatives)}
        fetches = {name: _fetch(graph, tensor.name, tensor.dtype) for name, tensor in sources.items()}
        for name, output in updates.items():
            sources[output] = named[name]
            fetches[output] = _fetch(graph, latest[named[name].op.name], value_spec(named[name]).dtype)
        feeds = {name: tensor.name for name, tensor in named.items()}
        if host is not None:
            feeds |= _cut_at(graph, host.results)
            named = {**host.results, **named}
        _refuse_unexportable(graph)
        altered = [node.name for node in all_nodes(graph) if _alters_gradient(node)]
        gather_random_windows(graph)
        merge_duplicates(graph, fetches.values())
        if derivatives:
            protect_marks(graph, next(node for node in graph.node if f"{node.name}:0" in feeds.values()))
        with tf.Graph().as_default():
            graph = tf_loader.tf_optimize(list(feeds.values()), list(fetches.values()), graph)
    model = _translate(Frozen(graph, feeds, fetches, {}))
    for field, tensors in ((model.graph.input, named), (model.graph.output, sources)):
        del field[:]
        field.extend(_declared(name, value_spec(tensor)) for name, tensor in tensors.items())
    # The checker insists on each output's rank, which TensorFlow does not always know.
    ports = (*model.graph.input, *model.graph.output)
    unranked = [value.type.tensor_type for value in ports if not value.type.tensor_type.HasField("shape")]
    for kind in unranked:
        kind.shape.SetInParent()
    check_structure(model)
    for kind in unranked:
        kind.ClearField("shape")
    if derivatives:  # the tapes have followed the custom gradients that they could see
        followed = {operation.name for operation in function.graph.get_operations() if operation.type == "IdentityN"}
        _refuse_altered(next((name for name in altered if name not in followed), None))
    return Pure(function, model, inputs, outputs, updates, next(iter(altered), None), host)


def with_gradient(function: Any, recording: Recording) -> list[bool]:
    """For each of a function's inputs, whether TensorFlow would give it a gradient of the outputs instead of None."""
    reached, pending = set(), list(filter(carries_gradient, function.outputs))
    while pending:
        if (tensor := pending.pop()).name not in reached:
            reached.add(tensor.name)
            pending.extend(recording.inputs(tensor.op))
    return [tensor.name in reached for tensor in function.inputs]


def _refuse_altered(operation: str | None) -> None:
    if operation:
        raise ConversionError(
            f"The operation at '{operation}' has a custom gradient (tf.custom_gradient or fake quantisation), which "
            "onnxcl cannot honour there.\nWrite it with ordinary operations and stop_gradient."
        )


def _refuse_unexportable(graph: Any) -> None:
    for node in all_nodes(graph):
        if node.op in _UNSEEDED:
            raise ConversionError(
                f"The operation {node.op} at '{node.name}' draws from TensorFlow's hidden generator in a loop, "
                "a branch or a saved function.\n"
                "Draw the numbers outside it, or use TensorFlow's stateless functions."
            )


def _alters_gradient(node: Any) -> bool:
    if "_gradient_op_type" not in node.attr:
        return bool(node.op.startswith(_STRAIGHT_THROUGH))
    return is_custom_rule(node.attr["_gradient_op_type"].s.decode())


def _settle_captures(graph: Any, function: Any, inputs: Sequence[str | None]) -> None:
    """TensorFlow makes a captured tensor a constant if it is small, and a placeholder if not. Here names decide."""
    nodes = {node.name: node for node in graph.node}
    captured = zip(reversed(inputs), reversed(function.inputs), reversed(function.captured_inputs), strict=False)
    for name, tensor, value in captured:
        if name is None and tensor.dtype == tf.resource:  # a lookup table, which only the host reads
            continue
        node = nodes[tensor.op.name]
        as_placeholder(node, value_spec(tensor))
        if name is None:
            node.op = "Const"
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))
            del node.attr["shape"]


def _cut_at(graph: Any, tensors: Mapping[str, Any]) -> dict[str, str]:
    """Have whatever reads these tensors read a placeholder instead. Returns those, by the same names."""
    placeholders = {tensor.name.removesuffix(":0"): f"onnxcl_{name}" for name, tensor in tensors.items()}
    for node in graph.node:
        node.input[:] = [placeholders.get(name.removesuffix(":0"), name) for name in node.input]
    for name, tensor in tensors.items():
        as_placeholder(graph.node.add(name=f"onnxcl_{name}"), value_spec(tensor))
    return {name: f"onnxcl_{name}:0" for name in tensors}


def _fetch(graph: Any, source: str, dtype: Any) -> str:
    """Each output gets a node of its own, since two may be the same tensor, or an input."""
    node = graph.node.add(name=f"{_FETCH}{len(graph.node)}", op="Identity", input=[source])
    node.attr["T"].type = dtype.as_datatype_enum
    return f"{node.name}:0"


def _translate(frozen: Frozen) -> onnx.ModelProto:
    replace_all_inputs = Graph.replace_all_inputs

    def by_index(graph: Any, old: str, new: str, ops: Any = None) -> None:
        """tf2onnx would search all nodes for the readers of each output, and a step has one for each variable."""
        replace_all_inputs(graph, old, new, None if old.startswith(_FETCH) else ops)

    with (
        mock.patch.dict(HANDLERS, StopGradient=lambda graph, node: None, Print=translate_mark),
        mock.patch.object(Graph, "replace_all_inputs", by_index),
    ):
        model = translate(frozen, optimize=False, rewriters=FOR_TRAINING)
    model.ir_version = max(model.ir_version, _METADATA_IR_VERSION)
    model.graph.doc_string = ""
    _finish_identities(model.graph)
    return model


def _finish_identities(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if node.op_type == "StopGradient":
            node.op_type = "Identity"
            del node.attribute[:]
            node.metadata_props.add(key=STOP_GRADIENT, value="1")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _finish_identities(attribute.g)


def _declared(name: str, spec: Any) -> onnx.ValueInfoProto:
    shape = None if spec.shape.rank is None else spec.shape.as_list()
    with more_types():
        return helper.make_tensor_value_info(name, tf_utils.map_tf_dtype(spec.dtype), shape)

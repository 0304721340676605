"""A traced function becomes a pure ONNX function of its arguments and variables, with the same gradients."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import onnx
import tensorflow as tf
from keras.src.losses import losses
from onnx import helper
from tensorflow.python.framework import ops
from tf2onnx import tf_loader, tf_utils

from onnxcl.converters.check.validation import check_structure
from onnxcl.converters.corrections.rewriters import FOR_TRAINING
from onnxcl.converters.failures import explained
from onnxcl.converters.graphs.freezing import Frozen, all_nodes
from onnxcl.converters.handlers import HANDLERS
from onnxcl.converters.pure.random_crops import gather_random_windows
from onnxcl.converters.pure.unbinding import as_placeholder, unbind, value_spec
from onnxcl.converters.translation import translate
from onnxcl.errors import ConversionError
from onnxcl.metadata import STOP_GRADIENT

_METADATA_IR_VERSION = 10  # the first in which a node has metadata

# These custom gradients of TensorFlow's are the true derivative, and only save memory.
_TRUE_GRADIENTS = ("swish.", "recompute_grad.")
_STRAIGHT_THROUGH = ("FakeQuant", "QuantizeAndDequantize")  # they round, but TensorFlow gives them a slope
_UNSEEDED = ("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal", "RandomShuffle")
_RNN = importlib.import_module("keras.src.backend.tensorflow.rnn")  # in older Keras, a function hides the module


@dataclass(frozen=True)
class Pure:
    function: Any  # the concrete function that `model` stands for
    model: onnx.ModelProto
    inputs: Sequence[str | None]  # for each of the function's inputs, captured ones included; None is a constant
    outputs: Sequence[str]
    updates: Mapping[str, str]  # for each variable that changes, the output that holds its next value
    altered_gradient: str | None  # an operation whose gradient in TensorFlow is not the model's

    def refuse_altered_gradient(self) -> None:
        if self.altered_gradient:
            raise ConversionError(
                f"The operation at '{self.altered_gradient}' has a custom gradient (tf.custom_gradient or fake "
                "quantisation), which onnxcl cannot honour.\nWrite it with ordinary operations and stop_gradient."
            )


@contextlib.contextmanager
def portable_tracing() -> Iterator[None]:
    """Keras would trace recurrent layers to cuDNN's operations where there is a GPU, and hinge losses to a branch."""
    with (
        mock.patch.object(_RNN, "_is_gpu_available", lambda: False),
        mock.patch.object(losses, "convert_binary_labels_to_hinge", _signed_labels),
    ):
        yield


def _signed_labels(labels: Any) -> Any:
    return tf.where(tf.reduce_all((labels == 0) | (labels == 1)), 2 * labels - 1, labels)


def export_pure(function: Any, inputs: Sequence[str | None]) -> Pure:
    """Call it inside `quiet_tensorflow`. The names in `inputs` become those of the model's inputs."""
    named = {name: tensor for name, tensor in zip(inputs, function.inputs, strict=True) if name is not None}
    with explained("TensorFlow cannot prepare the function for export"):
        graph, latest = unbind(function)
        _refuse_unexportable(graph)
        altered = next((node.name for node in all_nodes(graph) if _alters_gradient(node)), None)
        _settle_captures(graph, function, inputs)
        gather_random_windows(graph)
        updates = {name: f"{name}.next" for name, tensor in named.items() if tensor.op.name in latest}
        sources = {f"output.{index}": tensor for index, tensor in enumerate(function.outputs)}
        outputs = list(sources)
        fetches = {name: _fetch(graph, tensor.name, tensor.dtype) for name, tensor in sources.items()}
        for name, output in updates.items():
            sources[output] = named[name]
            fetches[output] = _fetch(graph, latest[named[name].op.name], value_spec(named[name]).dtype)
        feeds = {name: tensor.name for name, tensor in named.items()}
        with tf.Graph().as_default():
            graph = tf_loader.tf_optimize(list(feeds.values()), list(fetches.values()), graph)
    model = _translate(Frozen(graph, feeds, fetches, {}))
    for field, tensors in ((model.graph.input, named), (model.graph.output, sources)):
        del field[:]
        field.extend(_declared(name, value_spec(tensor)) for name, tensor in tensors.items())
    # The checker insists on each output's rank, which TensorFlow does not always know.
    unranked = [value.type.tensor_type for value in model.graph.output if not value.type.tensor_type.HasField("shape")]
    for kind in unranked:
        kind.shape.SetInParent()
    check_structure(model)
    for kind in unranked:
        kind.ClearField("shape")
    return Pure(function, model, inputs, outputs, updates, altered)


def with_gradient(function: Any, outputs: Sequence[Any]) -> list[bool]:
    """For each of a function's inputs, whether TensorFlow would give it a gradient of `outputs` instead of None."""
    reached, pending = set(), list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor.name not in reached and (tensor.dtype.is_floating or tensor.dtype in (tf.resource, tf.variant)):
            reached.add(tensor.name)
            if tensor.op.type not in ("StopGradient", "ZerosLike", "OnesLike"):
                pending.extend(tensor.op.inputs)
    return [tensor.name in reached for tensor in function.inputs]


def _refuse_unexportable(graph: Any) -> None:
    for node in all_nodes(graph):
        if node.op in _UNSEEDED:
            raise ConversionError(
                f"The operation {node.op} at '{node.name}' draws from TensorFlow's hidden generator.\n"
                "Use keras.random with a keras.random.SeedGenerator, or TensorFlow's stateless functions."
            )


def _alters_gradient(node: Any) -> bool:
    if "_gradient_op_type" not in node.attr:
        return bool(node.op.startswith(_STRAIGHT_THROUGH))
    rule = ops.gradient_registry.lookup(node.attr["_gradient_op_type"].s.decode())
    for wrapper in ("tape_grad_fn", "grad_fn"):
        rule = inspect.getclosurevars(rule).nonlocals.get(wrapper, rule) if inspect.isfunction(rule) else rule
    module, name = getattr(rule, "__module__", ""), getattr(rule, "__qualname__", "")
    return not (module.startswith("tensorflow.") and name.startswith(_TRUE_GRADIENTS))


def _settle_captures(graph: Any, function: Any, inputs: Sequence[str | None]) -> None:
    """TensorFlow makes a captured tensor a constant if it is small, and a placeholder if not. Here names decide."""
    nodes = {node.name: node for node in graph.node}
    captured = zip(reversed(inputs), reversed(function.inputs), reversed(function.captured_inputs), strict=False)
    for name, tensor, value in captured:
        node = nodes[tensor.op.name]
        as_placeholder(node, value_spec(tensor))
        if name is None:
            node.op = "Const"
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))
            del node.attr["shape"]


def _fetch(graph: Any, source: str, dtype: Any) -> str:
    """Each output gets a node of its own, since two may be the same tensor, or an input."""
    node = graph.node.add(name=f"onnxcl_fetch_{len(graph.node)}", op="Identity", input=[source])
    node.attr["T"].type = dtype.as_datatype_enum
    return f"{node.name}:0"


def _translate(frozen: Frozen) -> onnx.ModelProto:
    with mock.patch.dict(HANDLERS, StopGradient=lambda graph, node: None):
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
    return helper.make_tensor_value_info(name, tf_utils.map_tf_dtype(spec.dtype), shape)

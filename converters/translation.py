"""A frozen graph becomes an ONNX model, through tf2onnx and the handlers."""

import logging
from typing import Any

import onnx
import tensorflow as tf
from onnx import numpy_helper
from tf2onnx import optimizer, tfonnx

from onnxcl.converters.failures import gist
from onnxcl.converters.freezing import Frozen, all_nodes
from onnxcl.converters.handlers import HANDLERS, Handler
from onnxcl.errors import ConversionError

OPSET = 18  # the highest that tf2onnx writes


def translate(frozen: Frozen, *, optimize: bool) -> onnx.ModelProto:
    failed = _FailedNodes()
    logging.getLogger("tf2onnx").addHandler(failed)
    try:
        model = _run_tf2onnx(frozen, optimize)
    except Exception as error:
        culprits = [node for node in all_nodes(frozen.graph) if node.name in failed.names[:1]]
        what = f"the operation {culprits[0].op} at '{culprits[0].name}'" if culprits else "the model"
        raise ConversionError(
            f"tf2onnx cannot convert {what}: {gist(error)}\nRewrite that part, or pin its sizes with input_signature."
        ) from error
    finally:
        logging.getLogger("tf2onnx").removeHandler(failed)
    _attach_large_weights(model, frozen)
    return model


def _run_tf2onnx(frozen: Frozen, optimize: bool) -> onnx.ModelProto:
    # Not from_graph_def: it carries on after errors, and copies the whole graph before each optimisation.
    with tf.Graph().as_default() as tf_graph:
        tf.import_graph_def(frozen.graph, name="")
        graph = tfonnx.process_tf_graph(
            tf_graph,
            opset=OPSET,
            input_names=[*frozen.inputs.values(), *frozen.large_weights],
            output_names=list(frozen.outputs.values()),
            tensors_to_rename={tensor: name for name, tensor in (frozen.inputs | frozen.outputs).items()},
            custom_op_handlers={operation: _adapted(handler) for operation, handler in HANDLERS.items()},
        )
    if optimize:
        graph = optimizer.optimize_graph(graph, catch_errors=False)
    model: onnx.ModelProto = graph.make_model("")
    return model


def _adapted(handler: Handler) -> tuple[Any, list[str]]:
    return (lambda graph, node, name, arguments: handler(graph, node)), []


def _attach_large_weights(model: onnx.ModelProto, frozen: Frozen) -> None:
    for value in list(model.graph.input):
        if value.name in frozen.large_weights:
            model.graph.input.remove(value)
            model.graph.initializer.append(numpy_helper.from_array(frozen.large_weights[value.name], value.name))


class _FailedNodes(logging.Handler):
    """tf2onnx's exceptions do not say which node they are about; only its log does."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.names: list[object] = []

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Failed to convert node") and isinstance(record.args, tuple):
            self.names.append(record.args[0])

"""A frozen graph becomes an ONNX model, through tf2onnx and the handlers."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import onnx
import tensorflow as tf
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from tf2onnx import tf_utils, tfonnx, utils

from onnxcl.converters.control import with_control_flow
from onnxcl.converters.corrections import optimizer
from onnxcl.converters.corrections.broadcasting import with_broadcast_shapes
from onnxcl.converters.corrections.mapping import with_handlers
from onnxcl.converters.corrections.rewriters import FOR_INFERENCE, Rewriter, with_rewriters
from onnxcl.converters.corrections.widening import widen
from onnxcl.converters.failures import Refusal, gist
from onnxcl.converters.graphs.freezing import Frozen, all_nodes
from onnxcl.errors import ConversionError

OPSET = 18  # the highest that tf2onnx writes


def translate(frozen: Frozen, *, optimize: bool, rewriters: Sequence[Rewriter] = FOR_INFERENCE) -> onnx.ModelProto:
    def describe(name: object) -> str:
        """A translation's nodes have names that begin with their operation's."""
        sources = [node for node in all_nodes(frozen.graph) if str(name).startswith(node.name)]
        source = max(sources, key=lambda node: len(node.name), default=None)
        return f"{source.op} at '{source.name}'" if source else f"'{name}'"

    with failures_named(describe), more_types():
        # Not from_graph_def: it carries on after errors, and copies the whole graph before each optimisation.
        with tf.Graph().as_default() as tf_graph:
            tf.import_graph_def(frozen.graph, name="")
            graph = process(tf_graph, frozen.inputs, frozen.outputs, frozen.large_weights, rewriters)
        return finish(graph, dict(frozen.large_weights), optimize)


@contextlib.contextmanager
def failures_named(describe: Callable[[object], str]) -> Iterator[None]:
    failed = _FailedNodes()
    logging.getLogger("tf2onnx").addHandler(failed)
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        names = [error.name] if isinstance(error, Refusal) else failed.names
        what = f"the operation {describe(names[0])}" if names else "the model"
        raise ConversionError(
            f"tf2onnx cannot convert {what}: {gist(error)}\nRewrite that part, or pin its sizes with input_signature."
        ) from error
    finally:
        logging.getLogger("tf2onnx").removeHandler(failed)


@contextlib.contextmanager
def more_types() -> Iterator[None]:
    """tf2onnx lacks most quantised types, and takes bfloat16 for float16, whose range is far smaller."""
    types = {dtype: np.dtype(dtype.name[1:]) for dtype in (tf.qint8, tf.qint16, tf.quint16, tf.qint32)}
    types[tf.bfloat16] = np.dtype(tf.bfloat16.as_numpy_dtype)
    codes = {dtype.as_datatype_enum: helper.np_dtype_to_tensor_dtype(plain) for dtype, plain in types.items()}
    with (
        mock.patch.dict(tf_utils.TF_TO_ONNX_DTYPE, codes),
        mock.patch.dict(utils.ONNX_TO_NUMPY_DTYPE, {onnx.TensorProto.BFLOAT16: tf.bfloat16.as_numpy_dtype}),
    ):
        yield


def process(
    graph: Any,
    inputs: dict[str, str],
    outputs: dict[str, str],
    weights: Iterable[str],
    rewriters: Sequence[Rewriter] = FOR_INFERENCE,
    **source: str,
) -> Any:
    with with_handlers(), with_rewriters(rewriters), with_control_flow(OPSET), with_broadcast_shapes():
        return tfonnx.process_tf_graph(
            graph,
            opset=OPSET,
            input_names=[*inputs.values(), *weights],
            output_names=list(outputs.values()),
            tensors_to_rename={tensor: name for name, tensor in (inputs | outputs).items()},
            **source,
        )


def finish(graph: Any, weights: dict[str, NDArray[Any]], optimize: bool) -> onnx.ModelProto:
    if optimize:
        graph, detached = optimizer.optimize(graph)
        weights |= detached
    model: onnx.ModelProto = graph.make_model("")
    for name, code in widen(model).items():
        raise Refusal(name, f"ONNX has no such operation for {helper.tensor_dtype_to_np_dtype(code)}")
    _attach_weights(model, weights)
    return model


def _attach_weights(model: onnx.ModelProto, weights: dict[str, NDArray[Any]]) -> None:
    for value in list(model.graph.input):
        if (weight := weights.get(value.name)) is not None:
            # Filled in place, since appending a finished tensor would copy it again.
            tensor = model.graph.initializer.add(name=value.name, dims=weight.shape)
            tensor.data_type = value.type.tensor_type.elem_type
            tensor.raw_data = numpy_helper.tobytes_little_endian(weight)
            model.graph.input.remove(value)


class _FailedNodes(logging.Handler):
    """tf2onnx's exceptions do not say which node they are about; only its log does."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.names: list[object] = []

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Failed to convert node") and isinstance(record.args, tuple):
            self.names.append(record.args[0])

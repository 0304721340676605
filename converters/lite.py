"""A TensorFlow Lite model. tf2onnx reads the file itself, and TensorFlow's interpreter gives the results to match."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import tensorflow as tf
from numpy.typing import NDArray
from tf2onnx import tflite_utils

from onnxcl.converters.failures import explained
from onnxcl.converters.samples import Sample
from onnxcl.converters.tracing import Traced, choose_signature, unique
from onnxcl.converters.translation import translate_lite
from onnxcl.converters.validation import Tolerance

# The interpreter multiplies integers where ONNX rounds floats, and each rounding that falls the other way spreads.
_QUANTISED_TOLERANCE = 5e-2


class LiteModel:
    def __init__(self, path: Path, signature: str | None) -> None:
        self._path = path
        with explained(f"Cannot load '{path}'", "Convert it again with tf.lite.TFLiteConverter."):
            resolver = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            interpreter = tf.lite.Interpreter(model_content=path.read_bytes(), experimental_op_resolver_type=resolver)
            self._interpreter, self._runner, self._subgraph = interpreter, None, 0
            if interpreter.get_signature_list() or signature is not None:
                runner = interpreter.get_signature_runner(choose_signature(interpreter.get_signature_list(), signature))
                self._runner, self._subgraph = runner, runner._subgraph_index
                self._inputs, self._results = runner.get_input_details(), runner.get_output_details()
            else:
                self._inputs = {tensor["name"]: tensor for tensor in interpreter.get_input_details()}
                self._results = {tensor["name"]: tensor for tensor in interpreter.get_output_details()}
        taken = set(self._inputs)
        self._outputs = {unique(name, taken): tensor for name, tensor in self._results.items()}
        # Shapes inside the file are only those of one call, wherever an input's size is open.
        is_open = any(-1 in tensor["shape_signature"] for tensor in self._inputs.values())
        shapes = (None if is_open and -1 not in x["shape_signature"] else _shape(x) for x in self._outputs.values())
        self.outputs = list(map(tf.TensorSpec, shapes))

    def traced(self) -> Traced:
        specs = {name: tf.TensorSpec(_shape(tensor), tensor["dtype"]) for name, tensor in self._inputs.items()}
        return Traced(self._path.stem, self, specs, list(self._outputs), len(self._tensors()))

    def __call__(self, *tensors: Any) -> list[Any]:
        feed = dict(zip(self._inputs, map(np.asarray, tensors), strict=True))
        try:
            results = self._runner(**feed) if self._runner else self._invoke(feed)
        except (RuntimeError, ValueError) as error:
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from error
        return [tf.constant(results[name]) for name in self._results]

    def _invoke(self, feed: dict[str, Any]) -> dict[str, Any]:
        for name, value in feed.items():
            self._interpreter.resize_tensor_input(self._inputs[name]["index"], value.shape)
        self._interpreter.allocate_tensors()
        for name, value in feed.items():
            self._interpreter.set_tensor(self._inputs[name]["index"], value)
        self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(tensor["index"]) for name, tensor in self._results.items()}

    def _tensors(self) -> list[dict[str, Any]]:
        return list(self._interpreter.get_tensor_details(self._subgraph))

    def tolerance(self, samples: Sequence[Sample]) -> Tolerance:
        """A quantised model is chaotic, so it gets room for what the least change of its inputs does to its results."""
        if not any(tensor["quantization_parameters"]["scales"].size for tensor in self._tensors()):
            return Tolerance()
        room = {name: float(bool(tensor["quantization"][0])) for name, tensor in self._outputs.items()}
        for sample in samples:
            shaken = self(*(_shaken(sample.inputs[name], tensor) for name, tensor in self._inputs.items()))
            for name, result in zip(self._outputs, shaken, strict=True):
                if result.shape == sample.outputs[name].shape and (result.dtype.is_floating or room[name]):
                    change = np.abs(result.numpy().astype(float) - sample.outputs[name]).max(initial=0)
                    room[name] = max(room[name], 2 * float(change))
        return Tolerance(_QUANTISED_TOLERANCE, room)

    def translate(self, *, optimize: bool) -> onnx.ModelProto:
        read = tflite_utils.read_tflite_model

        def read_signature(path: str) -> tuple[Any, ...]:
            graphs, codes, model, shapes = read(path)
            return graphs, codes, model, shapes if self._subgraph == 0 else {}

        # tf2onnx knows nothing of signatures: it takes the first subgraph's shapes, and the last one for the model.
        with (
            mock.patch.object(tflite_utils, "read_tflite_model", read_signature),
            mock.patch.object(tflite_utils, "get_model_subgraphs", lambda model: _callees_first(model, self._subgraph)),
        ):
            inputs, outputs = ({name: x["name"] for name, x in side.items()} for side in (self._inputs, self._outputs))
            return translate_lite(self._path, inputs, outputs, optimize=optimize)


def _shaken(x: NDArray[Any], tensor: dict[str, Any]) -> NDArray[Any]:
    rng = np.random.default_rng(0)
    if x.dtype.kind == "f":
        return np.asarray(x * rng.uniform(0.995, 1.005, x.shape), x.dtype)
    return np.asarray(x ^ (rng.random(x.shape) < 0.1), x.dtype) if tensor["quantization"][0] else x


def _shape(tensor: dict[str, Any]) -> list[int | None]:
    return [None if size < 0 else int(size) for size in tensor["shape_signature"]]


def _callees_first(model: Any, main: int) -> list[Any]:
    def order(index: int) -> list[int]:
        return [*(x for callee in tflite_utils.get_subgraph_dependencies(model, index) for x in order(callee)), index]

    return [model.Subgraphs(index) for index in dict.fromkeys(order(main))]

"""A TensorFlow Lite model, whose interpreter gives the results to match."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from numpy.typing import NDArray

from onnxcl.converters.check.samples import Sample
from onnxcl.converters.check.validation import Tolerance, check_results
from onnxcl.converters.failures import explained
from onnxcl.converters.graphs.tracing import Traced, unique
from onnxcl.converters.lite.file import LiteFile
from onnxcl.converters.lite.graph import Tensor
from onnxcl.converters.lite.interpreter import Interpreter, Rejected
from onnxcl.converters.lite.quantized import spell_out_quantization
from onnxcl.converters.lite.respelling import respell
from onnxcl.converters.lite.shapes import settle_shapes
from onnxcl.converters.lite.stages import Stages, is_lacking
from onnxcl.converters.lite.state import remove_state
from onnxcl.converters.lite.stream import Stream
from onnxcl.converters.lite.translation import refuse_unknown_operators, translate_lite
from onnxcl.errors import ConversionError
from onnxcl.metadata import RESET, STATE

# The interpreter multiplies integers where ONNX rounds floats, and each rounding that falls the other way spreads.
_QUANTISED_TOLERANCE = 5e-2
_CALLS = 3  # that a stream is checked after
_TRANSPOSED = ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")


class LiteModel:
    def __init__(self, path: Path, signature: str | None, stream: bool = False) -> None:
        file = LiteFile(path, signature)
        self._name, self._graph = path.stem, file.graph
        taken: set[str] = set()
        self._inputs = _named(file.input_names, file.graph.inputs, "input", taken)
        self._outputs = _named(file.output_names, file.graph.outputs, "output", taken)
        with file.damage_reported():
            self._prepare(file, stream, taken)
        self.outputs = [tf.TensorSpec(tensor.sizes) for tensor in file.graph.outputs[: len(self._outputs)]]

    def _prepare(self, file: LiteFile, stream: bool, taken: set[str]) -> None:
        """Whatever the file alone shows to be wrong is refused before the interpreter sees it."""
        interpreter = Interpreter(file)
        is_staged = any(map(is_lacking, file.graph.all_operators()))
        changes = remove_state(file.graph)
        if stream and is_staged and changes:
            raise ConversionError("The interpreter cannot check the state of a file with Flex or MediaPipe operators.")
        self._stream = Stream(changes if stream else [], taken)
        file.graph.outputs += self._stream.outputs.values()
        file.graph.prune()
        self._loses_state = not stream and not set(file.graph.all_tensors()).isdisjoint(x for x, _ in changes)
        refuse_unknown_operators(file.graph)
        file.check_order(file.graph)
        self._runner = Stages(file, interpreter) if is_staged else interpreter
        try:
            settle_shapes(file.graph, None if is_staged else interpreter)
        except Rejected as error:
            advice = "Convert the model that it was made from."
            raise ConversionError(f"Cannot load '{file.path}': {error}\n{advice}") from None
        self._stream.open_inputs(file.graph)
        self._is_quantised = any(tensor.quantization for tensor in file.graph.all_tensors())
        spell_out_quantization(file.graph)
        respell(file.graph)

    def traced(self) -> Traced:
        specs = {name: tf.TensorSpec(x.sizes, _dtype(x)) for name, x in self._inputs.items()}
        return Traced(self._name, self, specs, list(self._outputs), len(self._graph.operators))

    def example(self) -> dict[str, tuple[int, ...]]:
        """No draw would find the shape that a transposed convolution's result must have, but the file has stored it."""
        shapes = {x.operands[0]: x.outputs[0].stored_shape for x in self._graph.operators if x.kind in _TRANSPOSED}
        return {name: shapes[x] for name, x in self._inputs.items() if shapes.get(x)}

    def __call__(self, *tensors: Any) -> list[Any]:
        given = zip(self._inputs.values(), tensors, strict=True)
        feed = {x.index: np.asarray(value).view(np.dtype(x.dtype)) for x, value in given}
        try:
            return [tf.constant(x) for x in self._runner.run(feed, [x.index for x in self._outputs.values()])]
        except Rejected as error:
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from error

    def tolerance(self, samples: Sequence[Sample]) -> Tolerance:
        """A quantised model is chaotic, so it gets room for what the least change of its inputs does to its results."""
        if not self._is_quantised:
            return Tolerance()
        room = {name: float(bool(tensor.quantization)) for name, tensor in self._outputs.items()}
        for sample in samples:
            with contextlib.suppress(tf.errors.OpError):
                shaken = self(*(_shaken(sample.inputs[name], tensor) for name, tensor in self._inputs.items()))
                for name, result in zip(self._outputs, shaken, strict=True):
                    if result.shape == sample.outputs[name].shape and (result.dtype.is_floating or room[name]):
                        change = np.abs(result.numpy().astype(float) - sample.outputs[name]).max(initial=0)
                        room[name] = max(room[name], 2 * float(change))
        return Tolerance(_QUANTISED_TOLERANCE, room)

    def translate(self, *, optimize: bool) -> onnx.ModelProto:
        inputs, outputs = [*self._inputs, *self._stream.inputs], [*self._outputs, *self._stream.outputs]
        model = translate_lite(self._graph, inputs, outputs, optimize=optimize)
        model.graph.initializer.extend(self._stream.defaults)
        return model

    def describe_state(self, model: onnx.ModelProto, draw: Callable[[], Sequence[Sample]]) -> None:
        """`model` has passed the check of a first call. A stream must pass that of a later one too."""
        if self._loses_state:
            model.metadata_props.add(key=STATE, value=RESET)
        if self._stream.inputs:
            assert isinstance(self._runner, Interpreter)
            self._stream.declare(model)
            sample = (samples := draw())[0]
            feed = {x.index: sample.inputs[name] for name, x in self._inputs.items()}
            with explained("The export cannot be checked, because TFLite's interpreter fails on a later call"):
                results = self._runner.run(feed, [x.index for x in self._outputs.values()], calls=_CALLS)
            state = self._stream.after(_CALLS - 1, model, sample.inputs)
            later = Sample(sample.inputs | state, dict(zip(self._outputs, results, strict=True)))
            check_results(model, [later], self.tolerance(samples), None)


def _named(names: Sequence[str], tensors: Sequence[Tensor], stem: str, taken: set[str]) -> dict[str, Tensor]:
    """Names may have been stripped, or be repeated."""
    filled = (name or (stem if len(names) == 1 else f"{stem}_{place}") for place, name in enumerate(names))
    return {unique(name, taken): tensor for name, tensor in zip(filled, tensors, strict=True)}


def _shaken(x: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    rng = np.random.default_rng(0)
    if x.dtype.kind == "f":
        return np.asarray(x * rng.uniform(0.995, 1.005, x.shape), x.dtype)
    return np.asarray(x ^ (rng.random(x.shape) < 0.1), x.dtype) if tensor.quantization else x


def _dtype(tensor: Tensor) -> Any:
    """Quantised values are drawn from their whole range, and other integers near 0."""
    if tensor.quantization and tensor.dtype == np.int16:
        return tf.qint16
    return tf.resource if tensor.dtype is None else tensor.dtype

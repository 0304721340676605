"""A pure export has to prove itself too, on the first values that it is wanted for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import record

from onnxcl.converters.check.reference import reference_session
from onnxcl.converters.check.samples import lacks_cpu_kernel
from onnxcl.converters.failures import explained, gist
from onnxcl.converters.pure.export import Pure
from onnxcl.errors import ConversionError, InputError

Values = Mapping[str, NDArray[Any]]

_TOLERANCE, _TOLERANCE_OF_HALVES = 2e-3, 2e-2  # the largest error over the largest value
_NOISE = 1e-5  # what rounding leaves of a result that is truly zero, such as the mean of normalised values
_REWRITE = "Rewrite that part of the model with other operations."


def check_pure(pure: Pure, feed: Values) -> None:
    """Compare with TensorFlow's own result. No variable changes, since TensorFlow works on copies."""
    feed = {name: _finite(np.asarray(value)) for name, value in feed.items()}
    expected = _run_tensorflow(pure, feed)
    feed = feed if pure.host is None else pure.host.extended(feed)
    halves = (tf.float16, tf.bfloat16)
    is_coarse = any(x.dtype in halves for operation in pure.function.graph.get_operations() for x in operation.outputs)
    tolerance = _TOLERANCE_OF_HALVES if is_coarse else _TOLERANCE
    actual = _run_onnx(pure.model, feed)
    wrong = _first_wrong(list(expected), actual, expected, tolerance)
    if wrong in pure.updates.values():
        # A metric jumps where two scores swap places, so it is fairly judged only on the very same scores.
        actual = _run_onnx(*_given_outputs(pure, feed, expected))
        wrong = _first_wrong(list(pure.updates.values()), actual, expected, tolerance)
    if wrong is not None:
        raise ConversionError(f"The export disagrees with TensorFlow about '{wrong}'.\n{_REWRITE}")


def _finite(x: NDArray[Any]) -> NDArray[Any]:
    return x if x.dtype.kind != "f" or np.isfinite(x).all() else np.asarray(np.nan_to_num(x, posinf=0, neginf=0))


def _run_tensorflow(pure: Pure, feed: Values) -> Values:
    try:
        with tf.init_scope(), record.stop_recording(), tf.device("CPU"):
            try:
                return _call(pure, feed, with_xla=False)
            except tf.errors.OpError as error:
                if not lacks_cpu_kernel(error):
                    raise
            return _call(pure, feed, with_xla=True)
    except tf.errors.OpError as error:
        raise InputError(f"The data does not fit the model. TensorFlow says: {gist(error)}") from error


def _call(pure: Pure, feed: Values, *, with_xla: bool) -> Values:
    """On fresh copies of the variables, since a call that failed may have assigned to some."""
    function, copies, arguments = pure.function, {}, []
    constants = [*[None] * len(pure.inputs), *function.captured_inputs][-len(pure.inputs) :]
    for name, tensor, constant in zip(pure.inputs, function.inputs, constants, strict=False):
        if name is not None and tensor.dtype == tf.resource:
            copies[name] = tf.Variable(feed[name], trainable=False)
            arguments.append(copies[name].handle)
        else:
            arguments.append(constant if name is None else tf.constant(feed[name]))

    def call() -> Any:
        return function._inference_function.call_flat(*arguments)

    results = tf.function(call, jit_compile=True, autograph=False)() if with_xla else call()
    values = dict(zip(pure.outputs, results or (), strict=True))
    values |= {output: copies[name] for name, output in pure.updates.items()}
    return {name: np.asarray(value.numpy()) for name, value in values.items()}


def _run_onnx(model: onnx.ModelProto, feed: Values) -> Values:
    with explained("onnxruntime cannot run the export", _REWRITE):
        results = reference_session(model).run(None, feed)
    return dict(zip((value.name for value in model.graph.output), results, strict=True))


def _given_outputs(pure: Pure, feed: Values, expected: Values) -> tuple[onnx.ModelProto, Values]:
    """The model with the function's outputs as inputs of whatever else is computed from them, and its feed."""
    model, given = onnx.ModelProto(), dict(feed)
    model.CopyFrom(pure.model)
    producers = {name: node for node in model.graph.node for name in node.output}
    for value in model.graph.output[: len(pure.outputs)]:
        name = value.name
        while name in producers and producers[name].op_type == "Identity" and name not in given:
            name = producers[name].input[0]
        if name in producers and name not in given:
            outputs = producers[name].output
            outputs[list(outputs).index(name)] = f"{name}.unused"
            model.graph.input.add(name=name, type=value.type)
            given[name] = expected[value.name]
    return model, given


def _first_wrong(names: Sequence[str], actual: Values, expected: Values, tolerance: float) -> str | None:
    return next((name for name in names if not _agree(actual[name], expected[name], tolerance)), None)


def _agree(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> bool:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if expected.dtype.kind in "biu":
        return np.array_equal(actual, expected)
    finite = np.isfinite(expected)
    error = np.abs(actual[finite].astype(np.float64) - expected[finite]).max(initial=0)
    return bool(error <= tolerance * np.abs(expected[finite]).max(initial=0) + _NOISE)

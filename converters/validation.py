"""tf2onnx reports success for invalid and for wrong graphs, so every export has to prove itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from numpy.typing import NDArray

from onnxcl.converters.failures import explained
from onnxcl.converters.freezing import Frozen
from onnxcl.converters.samples import Sample
from onnxcl.converters.translation import OPSET, translate
from onnxcl.errors import ConversionError

# The largest error over the largest value. A deep network's rounding stays well below; a wrong graph is far above.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 2e-2  # where any of the work is done in 16 bits

_REWRITE = "Rewrite that part of the model with other operations."


def check_structure(model: onnx.ModelProto) -> None:
    left: dict[str, str] = {}
    for node in _nodes(model.graph):
        if node.domain not in ("", "ai.onnx.ml") or not onnx.defs.has(node.op_type, OPSET, node.domain):
            left.setdefault(node.op_type, node.name)
    if left:
        listed = ", ".join(f"{operation} (at '{name}')" for operation, name in left.items())
        raise ConversionError(f"There is no ONNX translation for TensorFlow's {listed}.\n{_REWRITE}")
    with explained("The export is not valid ONNX", _REWRITE):
        onnx.checker.check_model(model)


def check_results(model: onnx.ModelProto, frozen: Frozen, samples: Sequence[Sample], *, locate: bool) -> None:
    """Compare with TensorFlow. `locate` spends another export on naming the first operation that differs."""
    tolerance = _tolerance(frozen)
    with explained("onnxruntime cannot run the export", _REWRITE):
        session = _session(model)
        results = [session.run(list(sample.outputs), sample.inputs) for sample in samples]
    for sample, values in zip(samples, results, strict=True):
        for (name, expected), actual in zip(sample.outputs.items(), values, strict=True):
            if difference := _difference(actual, expected, tolerance):
                culprit = _first_difference(frozen, sample, tolerance) if locate else ""
                raise ConversionError(
                    f"The export disagrees with TensorFlow: output '{name}' {difference}.{culprit}\n{_REWRITE}"
                )


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)


def _tolerance(frozen: Frozen) -> float:
    halves = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)
    in_half = any("T" in node.attr and node.attr["T"].type in halves for node in frozen.graph.node)
    return _HALF_TOLERANCE if in_half else _TOLERANCE


def _session(model: onnx.ModelProto) -> Any:
    options = onnxruntime.SessionOptions()
    # The graph is on trial, not onnxruntime's rewrites of it; packing would only copy the weights once more.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.log_severity_level = 4
    # By its full name, because onnxcl can stand in for onnxruntime.InferenceSession.
    session = onnxruntime.capi.onnxruntime_inference_collection.InferenceSession
    return session(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _difference(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> str | None:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return f"is {actual.dtype}{list(actual.shape)} instead of {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind != "f":
        wrong = np.count_nonzero(actual != expected)
        return f"differs in {wrong} of {expected.size} values" if wrong else None
    finite = np.isfinite(expected)
    if not np.isfinite(actual[finite]).all() or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return "has NaN or infinity in other places"
    error = np.abs(actual[finite].astype(np.float64) - expected[finite]).max(initial=0)
    largest = float(np.abs(expected[finite]).max(initial=0))
    # Below the smallest normal number, runtimes differ in whether they flush to zero.
    if error > tolerance * largest + float(np.finfo(expected.dtype).tiny):
        return f"is off by {error:.3g} where its largest value is {largest:.3g}"
    return None


def _first_difference(frozen: Frozen, sample: Sample, tolerance: float) -> str:
    """Export once more with every intermediate tensor as an output, and find the earliest wrong one."""
    try:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(frozen.graph, name="")
        tensors = [
            operation.outputs[0]
            for operation in graph.get_operations()  # the importer lists producers before their consumers
            if operation.inputs and operation.outputs and operation.outputs[0].dtype.is_numpy_compatible
        ]
        feed = {frozen.inputs[name]: value for name, value in sample.inputs.items()} | frozen.large_weights
        with tf.compat.v1.Session(graph=graph) as session:
            expected = session.run(tensors, feed)
        probed = replace(frozen, outputs={f"probe {tensor.name}": tensor.name for tensor in tensors})
        actual = _session(translate(probed, optimize=False)).run(list(probed.outputs), sample.inputs)
    except Exception:  # only a diagnosis: the disagreement is reported with or without it
        return ""
    for tensor, ours, theirs in zip(tensors, actual, expected, strict=True):
        if _difference(ours, np.asarray(theirs), tolerance):
            return f" The first operation that differs is {tensor.op.type} at '{tensor.op.name}'."
    return ""

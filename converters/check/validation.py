"""tf2onnx reports success for invalid and for wrong graphs, so every export has to prove itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from onnxcl.converters.check.endless import may_not_end, stopped_after
from onnxcl.converters.check.reference import reference_session
from onnxcl.converters.check.samples import Sample
from onnxcl.converters.failures import explained
from onnxcl.converters.graphs.freezing import Frozen
from onnxcl.converters.translation import translate
from onnxcl.deviation import deviation
from onnxcl.errors import ConversionError

# The largest error over the largest value. A deep network's rounding stays well below; a wrong graph is far above.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 2e-2  # where any of the work is done in 16 bits
_LEAST_SECONDS = 20  # that an export with a loop gets for a sample

_REWRITE = "Rewrite that part of the model with other operations."


@dataclass(frozen=True)
class Tolerance:
    relative: float = _TOLERANCE
    absolute: Mapping[str, float] = field(default_factory=dict)  # further room for quantised outputs, by name


def check_structure(model: onnx.ModelProto) -> None:
    with explained("The export is not valid ONNX", _REWRITE):
        onnx.checker.check_model(model)


def check_results(
    model: onnx.ModelProto,
    samples: Sequence[Sample],
    tolerance: Tolerance,
    locate: Callable[[Sample, float], str] | None,
) -> None:
    """Compare with TensorFlow. `locate` names the first operation that differs."""
    with explained("onnxruntime cannot run the export", _REWRITE):
        session = reference_session(model)
        is_timed = may_not_end(model.graph) and not isinstance(session, ReferenceEvaluator)  # which cannot be stopped
        results = [_in_time(session, x) if is_timed else session.run(list(x.outputs), x.inputs) for x in samples]
    for sample, values in zip(samples, results, strict=True):
        for (name, expected), actual in zip(sample.outputs.items(), values, strict=True):
            if difference := _difference(actual, expected, tolerance.relative, tolerance.absolute.get(name, 0)):
                culprit = locate(sample, tolerance.relative) if locate else ""
                raise ConversionError(
                    f"The export disagrees with TensorFlow: output '{name}' {difference}.{culprit}\n{_REWRITE}"
                )


def _in_time(session: Any, sample: Sample) -> Any:
    """A loop that ends for TensorFlow may never do so with other rounding."""
    options, seconds = onnxruntime.RunOptions(), _LEAST_SECONDS + 100 * sample.seconds
    try:
        with stopped_after(seconds, lambda: setattr(options, "terminate", True)):
            return session.run(list(sample.outputs), sample.inputs, options)
    except Exception as error:
        if not options.terminate:
            raise
        raise ConversionError(
            f"A loop of the export does not end within {seconds:.0f} s, though TensorFlow's does.\n"
            "Give it maximum_iterations, or a condition that rounding cannot decide."
        ) from error


def tolerance_of(frozen: Frozen) -> Tolerance:
    halves = (tf.float16.as_datatype_enum, tf.bfloat16.as_datatype_enum)
    in_half = any("T" in node.attr and node.attr["T"].type in halves for node in frozen.graph.node)
    return Tolerance(_HALF_TOLERANCE if in_half else _TOLERANCE)


def _difference(actual: NDArray[Any], expected: NDArray[Any], tolerance: float, room: float = 0) -> str | None:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return f"is {actual.dtype}{list(actual.shape)} instead of {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind in "biuO":
        slack = room and expected.size and room + tolerance * np.ptp(expected.astype(np.int64))
        wrong = np.count_nonzero(np.abs(actual.astype(np.int64) - expected) > slack if room else actual != expected)
        return f"differs in {wrong} of {expected.size} values" if wrong else None
    tiny = float(np.finfo(expected.dtype if expected.dtype.kind == "f" else np.float32).tiny)  # bfloat16's too
    if (found := deviation(actual, expected)) is None:
        return "has NaN or infinity in other places"
    # Below the smallest normal number, runtimes differ in whether they flush to zero.
    return str(found) if found.gap > tolerance * found.largest + tiny + room else None


def first_difference(frozen: Frozen, sample: Sample, tolerance: float) -> str:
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
        actual = reference_session(translate(probed, optimize=False)).run(list(probed.outputs), sample.inputs)
    except Exception:  # only a diagnosis: the disagreement is reported with or without it
        return ""
    for tensor, ours, theirs in zip(tensors, actual, expected, strict=True):
        if _difference(ours, np.asarray(theirs), tolerance):
            return f" The first operation that differs is {tensor.op.type} at '{tensor.op.name}'."
    return ""

"""tf2onnx fills in the shapes that TensorFlow does not know. These corrections make it mind broadcasting."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf
from tf2onnx import shape_inference


@contextlib.contextmanager
def with_broadcast_shapes() -> Iterator[None]:
    infer = shape_inference.infer_shape_for_op
    with mock.patch.multiple(
        shape_inference,
        infer_shape_for_op=lambda operation: _infer_equality(operation) or infer(operation),
        infer_shape_for_op_legacy=_unless_broadcast(shape_inference.infer_shape_for_op_legacy),
    ):
        yield


def _infer_equality(operation: Any) -> bool:
    """TensorFlow gives `==` no rank if open sizes might not fit, since the result would then be a single False."""
    if operation.type not in ("Equal", "NotEqual") or operation.outputs[0].shape.rank is not None:
        return False
    operation.outputs[0].set_shape(tf.broadcast_static_shape(*(x.shape for x in operation.inputs)))
    return operation.outputs[0].shape.rank is not None


def _unless_broadcast(guess: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """It gives the result and the other operands the shape of whichever it knows, though any may have more axes."""
    return lambda operation: operation.type not in ("SelectV2", "Pow") and guess(operation)

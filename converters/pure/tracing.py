"""Tracing a function so that it can become a pure one: with its tapes, its branches and its random numbers in view."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from keras.src.losses import losses
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.ops import gen_ctc_ops

from onnxcl.converters.pure.augmentation import plain_augmentation
from onnxcl.converters.pure.branches import selecting_branches
from onnxcl.converters.pure.ctc_loss import plain_ctc_loss, plain_sparse_ctc_loss
from onnxcl.converters.pure.distributions import plain_distributions
from onnxcl.converters.pure.generator import Generator
from onnxcl.converters.pure.partial_assignments import assigning_wholes
from onnxcl.converters.pure.tapes import Recording, recorded_tapes

_RNN = importlib.import_module("keras.src.backend.tensorflow.rnn")  # in older Keras, a function hides the module


@contextlib.contextmanager
def pure_tracing(generator: Generator, keeps_branches: bool = False) -> Iterator[Recording]:
    """Enter it inside the function that is being traced. With `keeps_branches`, those before any gradient stay.

    Keras would trace recurrent layers to cuDNN's operations where there is a GPU, and hinge losses to a branch.
    """
    with (
        recorded_tapes() as recording,
        selecting_branches(lambda: not keeps_branches or bool(recording.derivatives)),
        assigning_wholes(),
        generator.drawing(),
        plain_distributions(),
        plain_augmentation(),
        _inlining_functions(recording.graph),
        mock.patch.object(tf.nn, "ctc_loss", plain_ctc_loss),
        mock.patch.object(gen_ctc_ops, "ctc_loss", plain_sparse_ctc_loss),
        mock.patch.object(tf.math, "bincount", partial(_count_in_bins, tf.math.bincount)),
        mock.patch.object(_RNN, "_is_gpu_available", lambda: False),
        mock.patch.object(losses, "convert_binary_labels_to_hinge", _signed_labels),
    ):
        yield recording


def _inlining_functions(graph: Any) -> contextlib.AbstractContextManager[Any]:
    """A tf.function would keep its trace, marks and all, and hand it to TensorFlow later."""
    original: Callable[..., Any] = polymorphic_function.Function.__call__

    def call(function: Any, *arguments: Any, **keywords: Any) -> Any:
        current = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        while current is not graph and hasattr(current, "outer_graph"):
            current = current.outer_graph  # type: ignore[union-attr]
        if current is not graph:
            return original(function, *arguments, **keywords)
        body = function.python_function
        if function._autograph:
            body = tf.__internal__.autograph.tf_convert(body, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
        arguments, keywords = tf.nest.map_structure(_as_tensor, (arguments, keywords))
        return tf.nest.map_structure(_as_result, body(*arguments, **keywords))

    return mock.patch.object(polymorphic_function.Function, "__call__", call)


def _as_tensor(value: Any) -> Any:
    return tf.convert_to_tensor(value) if isinstance(value, np.ndarray | np.generic) else value


def _as_result(value: Any) -> Any:
    return tf.convert_to_tensor(value) if isinstance(value, int | float | tf.Variable) else _as_tensor(value)


def _count_in_bins(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """TensorFlow computes the number of bins from the data even where its limits are equal, as CategoryEncoding's."""
    counts, size = original(*arguments, **keywords), keywords.get("minlength")
    is_fixed = isinstance(size, int) and size == keywords.get("maxlength")
    if not (is_fixed and tf.is_symbolic_tensor(counts) and counts.op.type == "DenseBincount"):
        return counts
    (bins, _, weights), is_binary = counts.op.inputs, counts.op.get_attr("binary_output")
    return tf.raw_ops.DenseBincount(
        input=bins, size=tf.cast(size, bins.dtype), weights=weights, binary_output=is_binary
    )


def _signed_labels(labels: Any) -> Any:
    return tf.where(tf.reduce_all((labels == 0) | (labels == 1)), 2 * labels - 1, labels)

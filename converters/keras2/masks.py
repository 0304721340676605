"""How a model of either Keras treats padded sequences, so that a copy can be compared with its original."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from numpy.typing import NDArray

from onnxcl.converters.graphs.tracing import keras2_inference
from onnxcl.deviation import deviation

_BATCH, _OPEN_SIZE = 8, 12
_TOLERANCE = 1e-3

Result = tuple[NDArray[Any], NDArray[np.bool_]]  # an output and its mask, which weights the loss


def has_masks(model: Any) -> bool:
    nodes = (node for layer in model._flatten_layers() for node in layer.inbound_nodes)
    return any(getattr(x, "_keras_mask", None) is not None for node in nodes for x in tf.nest.flatten(node.outputs))


def padded_inputs(model: Any) -> Any:
    rng = np.random.default_rng(0)
    markers = [layer.mask_value for layer in model._flatten_layers() if isinstance(layer, tf_keras.layers.Masking)]

    def padded(tensor: Any) -> Any:
        """As an index, each value is 0 or 1, which any embedding has."""
        shape = [size or (_OPEN_SIZE if axis else _BATCH) for axis, size in enumerate(tensor.shape)]
        is_vectors = len(shape) > 2
        is_kept = rng.random([*shape[:-1], 1] if is_vectors else shape) < 0.6
        marker = markers[0] if markers and is_vectors else 0
        return tf.cast(np.where(is_kept, rng.uniform(1, 1.9, shape), marker), tensor.dtype)

    return tf.nest.map_structure(padded, model.input)


def results_of(model: Any, inputs: Any) -> list[Result]:
    with keras2_inference():
        outputs = tf.nest.flatten(model(inputs, training=False))
    for layer in (layer for layer in model._flatten_layers() if getattr(layer, "stateful", False)):
        layer.reset_states()
    masks = (getattr(x, "_keras_mask", None) for x in outputs)
    return [(np.asarray(x), np.asarray(True if m is None else m, bool)) for x, m in zip(outputs, masks, strict=True)]


def agree(actual: Sequence[Result], expected: Sequence[Result]) -> bool:
    for (x, x_mask), (y, y_mask) in zip(actual, expected, strict=True):
        found = deviation(x, y)
        if found is None or found.gap > _TOLERANCE * found.largest:
            return False
        if not (np.array_equal(x_mask, y_mask) or (x_mask.all() and y_mask.all())):
            return False
    return True

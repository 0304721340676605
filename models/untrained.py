"""The networks of the training recipes, for grey 32 × 32 images, as Keras would start them but without Keras."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from onnxcl.models.networks import GRAPHS, check_name, load_seeded

TRAINABLE = ("vgg16-32", "resnet18-32")
STARTS_KEY = "onnxcl.starts"
_TRUNCATED_DEVIATION = 0.8796256610342398  # of a standard normal that is cut off at ±2


class Initializer(NamedTuple):
    """A constant `size`, or random values with that standard deviation."""

    kind: str
    size: float

    def draw(self, rng: np.random.Generator, shape: Sequence[int]) -> NDArray[np.float32]:
        if self.kind == "constant":
            return np.full(shape, self.size, np.float32)
        if self.kind == "uniform":
            return (rng.random(shape, np.float32) - 0.5) * np.float32(self.size * math.sqrt(12))
        values = rng.standard_normal(shape, np.float32)
        while (far := np.abs(values) > 2).any():
            values[far] = rng.standard_normal(far.sum(), np.float32)
        return values * np.float32(self.size / _TRUNCATED_DEVIATION)


def graph_path(name: str) -> Path:
    check_name(name, TRAINABLE)
    return GRAPHS / f"{name}-training.onnx"


def untrained_network(name: str, seed: int = 0) -> onnx.ModelProto:
    """From "image" (batch, 32, 32, 1) to "logits", with its batch norms as nodes of their own."""
    return load_seeded(graph_path(name), STARTS_KEY, lambda fields: Initializer(*fields).draw, seed)


def keras_model(name: str, weights_of: onnx.ModelProto | None = None) -> Any:
    """The Keras model that the graph was made from, if need be with the weights of an `untrained_network`."""
    check_name(name, TRAINABLE)
    from onnxcl.models import cifar

    model = cifar.vgg16(channels=1) if name == "vgg16-32" else cifar.resnet18(channels=1)
    if weights_of is not None:
        weights = map(numpy_helper.to_array, weights_of.graph.initializer)
        model.set_weights([x.transpose(2, 3, 1, 0) if x.ndim == 4 else x for x in weights])
    return model

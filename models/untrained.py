"""The networks of the training recipes and benchmarks, as Keras would start them but without Keras."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from onnxcl.models.bert import BERT, bert
from onnxcl.models.networks import GRAPHS, check_name, load_seeded

TRAINABLE = ("vgg16-32", "resnet18-32")  # the recipes' networks, for grey 32 × 32 images
FROM_KERAS = (*TRAINABLE, "resnet50", "mobilenetv2")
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
    check_name(name, FROM_KERAS)
    return GRAPHS / f"{name}-training.onnx"


def untrained_network(name: str, seed: int = 0) -> onnx.ModelProto:
    """BERT with two classes, or a network from "image" (batch, height, width, channels) with its batch norms as nodes.

    Each gives "logits".
    """
    check_name(name, (*FROM_KERAS, BERT))
    if name == BERT:
        return bert(seed, classes=2)
    return load_seeded(graph_path(name), STARTS_KEY, lambda fields: Initializer(*fields).draw, seed)


def keras_model(name: str, weights_of: onnx.ModelProto | None = None) -> Any:
    """The Keras model that the graph was made from, if need be with the weights of an `untrained_network`."""
    check_name(name, FROM_KERAS)
    from onnxcl.models import cifar, imagenet

    if name in TRAINABLE:
        model = cifar.vgg16(channels=1) if name == "vgg16-32" else cifar.resnet18(channels=1)
    else:
        model = imagenet.resnet50() if name == "resnet50" else imagenet.mobilenetv2()
    if weights_of is not None:
        weights = map(numpy_helper.to_array, weights_of.graph.initializer)
        for weight, x in zip(model.weights, weights, strict=True):
            # A depthwise kernel has its last two axes the other way round, and one of them is of size 1.
            weight.assign(x.transpose(2, 3, 1, 0).reshape(weight.shape) if x.ndim == 4 else x)
    return model

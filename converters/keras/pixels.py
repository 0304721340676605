"""Which pixels a Keras model wants, by its own scaling layers or by the `keras.applications` network that it holds."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from onnxcl.converters.graphs.tracing import keras_of
from onnxcl.converters.pixel_scale import Values, probe, wanted_mode


class Pixels(NamedTuple):
    mode: str
    base: str | None  # the family whose documentation asks for the mode, unless the model's own layers do


class _Family(NamedTuple):
    name: str
    mode: str
    stem: str  # the name of its first convolution
    filters: int | None  # of that, if they are always the same
    mark: str  # the name of a later layer that tells it from other networks


# A model's own name is often changed, whereas its layers' are at most given a prefix or a suffix. The last three
# families are as built with include_preprocessing=False. EfficientNetV2's B variants are then left open: Keras
# documents one scale for them, and applies another.
_FAMILIES = (
    _Family("VGG", "caffe", "block1_conv1", 64, "block1_pool"),
    _Family("ResNet", "caffe", "conv1_conv", 64, "conv2_block1_0_bn conv2_block1_add"),
    _Family("ResNetV2", "tf", "conv1_conv", 64, "conv2_block1_preact_bn"),
    _Family("DenseNet", "torch", "conv1_conv", 64, "conv2_block1_concat"),
    _Family("Xception", "tf", "block1_conv1", 32, "block2_sepconv1"),
    _Family("InceptionV3", "tf", "conv2d", 32, "mixed0"),
    _Family("InceptionResNetV2", "tf", "conv2d", 32, "mixed_5b"),
    _Family("NASNet", "tf", "stem_conv1", None, "reduction_conv_1_stem_1"),
    _Family("MobileNet", "tf", "conv1", None, "conv_dw_1"),
    _Family("MobileNetV2", "tf", "conv1", None, "expanded_conv_depthwise"),
    _Family("MobileNetV3", "tf", "conv", None, "expanded_conv_depthwise"),
    _Family("ConvNeXt", "torch", "stem_conv", None, "stage_0_block_0_depthwise_conv"),
    _Family("EfficientNetV2", "tf", "stem_conv", 24, "block1a_project_conv"),
    _Family("EfficientNetV2", "tf", "stem_conv", 32, "block1a_project_conv block7g_project_conv"),
)


class _Reached(BaseException):
    """Ends a call at the first layer that learns. Keras would rewrite an Exception."""


def wanted_pixels(model: Any) -> Pixels | None:
    """Of a model's only input, or its only one with four axes."""
    inputs = (getattr(model, "inputs", None) or []) if keras_of(model) else []
    images = [x for x in inputs if len(x.shape) == 4 or len(inputs) == 1]
    if len(images) != 1:
        return None
    front = _Front(model, images[0])
    steps = probe(tuple(images[0].shape), front.run)
    if mode := wanted_mode(steps):
        return Pixels(mode, None)
    if front.stem is None or (last := steps[-1]) is None or not last.keeps_values or last.is_reordered:
        return None
    return next((Pixels(x.mode, x.name) for x in _FAMILIES if _is_of(x, front.stem, model)), None)


def _is_of(family: _Family, stem: Any, model: Any) -> bool:
    def is_named(layer: Any, name: str) -> bool:
        return bool(re.search(rf"(^|_){name}(_|$)", layer.name.replace("/", "_"), re.IGNORECASE))

    return (
        isinstance(stem, keras_of(stem).layers.Conv2D)
        and is_named(stem, family.stem)
        and (stem.filters == family.filters if family.filters else stem.strides != (1, 1))
        and all(any(is_named(layer, name) for layer in model._flatten_layers()) for name in family.mark.split())
    )


class _Front:
    """The layers, at any depth, that an image passes before one that learns."""

    def __init__(self, model: Any, image: Any) -> None:
        self._model, self._image = model, image
        self._values: list[Values] = []
        self.stem: Any = None  # that one, whose input is the last of the values

    def run(self, image: Values) -> list[Values]:
        self._values = []
        layers = self._model._flatten_layers(include_self=False)
        # Where the model fails on made-up inputs, what it has shown by then still holds.
        with contextlib.ExitStack() as undo, contextlib.suppress(_Reached, Exception):
            for layer in layers:
                own = vars(layer)  # past Keras's tracking of attributes
                undo.callback(own.update, call=own["call"]) if "call" in own else undo.callback(own.pop, "call")
                own["call"] = partial(self._watch, layer, layer.call)
            feed = [
                tf.cast(image if x is self._image else np.zeros([size or 1 for size in x.shape]), x.dtype)
                for x in self._model.inputs
            ]
            structure = feed[0] if isinstance(self._model, keras_of(self._model).Sequential) else self._model.input
            self._model(keras.tree.pack_sequence_as(structure, feed), training=False)
        return self._values

    def _watch(self, layer: Any, call: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        x = next(leaf for leaf in keras.tree.flatten((arguments, options)) if tf.is_tensor(leaf))
        self._values.append(np.asarray(x, np.float32))
        holds_layers = any(layer._flatten_layers(include_self=False))
        learns = layer.weights and not holds_layers and not isinstance(layer, keras_of(layer).layers.Normalization)
        if learns and (len(self._model.inputs) == 1 or len(x.shape) == 4):
            self.stem = layer
            raise _Reached
        result = call(*arguments, **options)
        self._values.append(np.asarray(keras.tree.flatten(result)[0], np.float32))
        return result

"""The benchmark networks in Keras, and random weights under which a wrong runtime cannot agree by accident."""

import contextlib
import math
from typing import Any

import keras
import numpy as np

from onnxcl.models import cifar


def build(name: str) -> Any:
    if name in ("vgg16-32", "resnet18-32"):
        return cifar.vgg16() if name == "vgg16-32" else cifar.resnet18()
    application, options = {
        "resnet50": (keras.applications.ResNet50, {}),
        "vgg16": (keras.applications.VGG16, {}),
        "mobilenetv2": (keras.applications.MobileNetV2, {}),
        "efficientnetb0": (keras.applications.EfficientNetB0, {}),
        # Its preprocessing subtracts about 120 from every pixel, beside which a standard-normal input is lost.
        "convnexttiny": (keras.applications.ConvNeXtTiny, {"include_preprocessing": False}),
    }[name]
    image = keras.Input((224, 224, 3), name="image")
    model = application(weights=None, input_tensor=image, classifier_activation=None, **options)
    # Given input_tensor, an application expects a list of one image.
    return keras.Model(image, model.output, name=model.name)


def randomize(model: Any, seed: int = 0) -> Any:
    """Redraw every trainable weight of a convolutional model, and fit its batch norms to a standard-normal batch.

    Keras's own initial values shrink the signal to nothing, and make biases, batch norm and layer scale no-ops.
    """
    rng = np.random.default_rng(seed)
    for layer in model._flatten_layers():
        for weight in layer._trainable_variables:
            mean, deviation = _distribution(layer, weight)
            weight.assign(mean + deviation * rng.standard_normal(weight.shape, dtype=np.float32))
    _fit_batch_norms(model, rng.standard_normal((4, *model.input_shape[1:]), dtype=np.float32))
    return model


def _distribution(layer: Any, weight: Any) -> tuple[float, float]:
    if len(weight.shape) > 1:
        fan_in = math.prod(weight.shape[: -2 if isinstance(layer, keras.layers.DepthwiseConv2D) else -1])
        return 0, math.sqrt(2 / fan_in)
    if weight.name == "bias":
        return 0, 0.1
    if weight.name == "beta":
        # A deep stack of centred ReLUs is chaotic: it would amplify rounding errors until correct runtimes disagree.
        return 0.5, 0.2
    if weight.name == "gamma":
        return 1, 0.1
    return 0.3, 0.05  # ConvNeXt's layer scale


def _fit_batch_norms(model: Any, batch: Any) -> None:
    layers = list(model._flatten_layers())
    if not any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers):
        return
    with contextlib.ExitStack() as undo:
        for layer in layers:
            # Without momentum one pass sets the statistics outright; without dropout they are those of inference.
            for kind, setting in ((keras.layers.BatchNormalization, "momentum"), (keras.layers.Dropout, "rate")):
                if isinstance(layer, kind):
                    undo.callback(setattr, layer, setting, getattr(layer, setting))
                    setattr(layer, setting, 0.0)
        model(batch, training=True)

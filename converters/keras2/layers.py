"""Layers that a Keras 2 file may need and tf_keras lacks."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf
import tf_keras


class Keras3Layer(tf_keras.layers.Layer):  # type: ignore[misc]
    """A user's layer that is written for Keras 3, as `tf.keras` now is, inside a model of Keras 2."""

    def __init__(self, make: Callable[[], Any], saved_as: str, **options: Any) -> None:
        super().__init__(autocast=False, **options)
        self.__dict__.update(inner=make(), saved_as=saved_as)  # past Keras's tracking of attributes

    @property
    def trainable_weights(self) -> list[Any]:
        return [weight.value for weight in self.inner.trainable_weights]

    @property
    def non_trainable_weights(self) -> list[Any]:
        return [weight.value for weight in self.inner.non_trainable_weights]

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def call(self, inputs: Any, **keywords: Any) -> Any:
        if not self.inner._call_has_mask_arg:
            keywords.pop("mask", None)
        if not self.inner.built:
            with tf.init_scope():
                call_keras3(self.inner, *tf.nest.map_structure(_symbolic, (inputs, keywords)))
        return call_keras3(self.inner, inputs, keywords)


def _symbolic(value: Any) -> Any:
    return keras.KerasTensor(value.shape, value.dtype.name) if tf.is_tensor(value) else value


def call_keras3(layer: Any, inputs: Any, keywords: Mapping[str, Any]) -> Any:
    """Keras 2 lists a recurrent layer's initial state among its inputs."""
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and isinstance(inputs, list):
        return layer(inputs[0], **{**keywords, "initial_state": inputs[1:]})
    return layer(inputs, **keywords)


class LegacyUpSampling2D(tf_keras.layers.UpSampling2D):  # type: ignore[misc]
    """Bilinear, as before Keras became part of TensorFlow: pixels are placed by their corners, not their centres."""

    def call(self, inputs: Any) -> Any:
        is_first = self.data_format == "channels_first"
        images = tf.transpose(inputs, [0, 2, 3, 1]) if is_first else inputs
        images = tf.compat.v1.image.resize_bilinear(images, tf.shape(images)[1:3] * self.size)
        result = tf.transpose(images, [0, 3, 1, 2]) if is_first else images
        result.set_shape(self.compute_output_shape(inputs.shape))
        return result

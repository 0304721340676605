"""Layers of Keras 3 that treat masks as Keras 2's did."""

import functools
from typing import Any

import keras
import tensorflow as tf
from keras import ops


class Keras2Merge(keras.layers.Wrapper):  # type: ignore[misc]
    """A step counts if no input masks it. In Keras 3 it counts unless all of them do."""

    def build(self, input_shape: Any) -> None:
        self.layer.build(input_shape)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def call(self, inputs: Any) -> Any:
        return self.layer.call([tf.identity(x) for x in inputs])  # without their masks, which would change the values

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        given = [each for each in mask or () if each is not None]
        if not given or isinstance(self.layer, keras.layers.Dot):
            return None
        if not isinstance(self.layer, keras.layers.Concatenate):
            return functools.reduce(ops.logical_and, given)
        return ops.all(ops.concatenate(list(map(_for_each_value, inputs, mask)), self.layer.axis), -1)


def _for_each_value(x: Any, mask: Any) -> Any:
    everywhere = ops.ones_like(x, "bool")
    if mask is None:
        return everywhere
    return ops.logical_and(everywhere, mask if ops.ndim(mask) == ops.ndim(x) else ops.expand_dims(mask, -1))


def _passing_masks_on(kind: type) -> type:
    """Some releases of Keras 3 drop the mask behind these layers. A class, unlike a flag, survives saving."""
    always = keras.Layer.supports_masking.getter(lambda _: True)
    return type(f"Keras2{kind.__name__}", (kind,), {"supports_masking": always, "__module__": __name__})


SEQUENCE_LAYERS = {
    name: _passing_masks_on(getattr(keras.layers, name))
    for name in ("Bidirectional", "GRU", "LSTM", "RNN", "SimpleRNN", "TimeDistributed")
}
CUSTOM_OBJECTS = {kind.__name__: kind for kind in (Keras2Merge, *SEQUENCE_LAYERS.values())}

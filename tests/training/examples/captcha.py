"""Reading text from images, with the older `ctc_batch_cost` in a layer that adds the loss."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


class CTCLayer(layers.Layer):
    def call(self, labels, probabilities):
        ones = ops.ones((ops.shape(labels)[0], 1), "int64")
        lengths = [ones * ops.cast(ops.shape(x)[1], "int64") for x in (probabilities, labels)]
        self.add_loss(tf.keras.backend.ctc_batch_cost(labels, probabilities, *lengths))
        return probabilities


def build():
    image, labels = keras.Input((8, 4, 1), name="image"), keras.Input((None,), name="label")
    columns = layers.Reshape((8, 8))(layers.Conv2D(2, 3, padding="same", activation="relu")(image))
    model = keras.Model([image, labels], CTCLayer()(labels, layers.Dense(5, "softmax")(columns)))
    model.compile(keras.optimizers.SGD(0.01))
    return model


def dataset(rng):
    samples = {"image": rng.random((20, 8, 4, 1), "float32"), "label": np.float32(rng.integers(0, 4, (20, 3)))}
    return tf.data.Dataset.from_tensor_slices(samples).batch(4)

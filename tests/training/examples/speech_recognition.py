"""Speech to characters, by the CTC loss."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def build():
    model = keras.Sequential(
        [
            keras.Input((None, 5)),
            layers.Conv1D(8, 3, 2, "same", activation="relu"),
            layers.Bidirectional(layers.GRU(4, return_sequences=True)),
            layers.Dense(5),
        ]
    )
    model.compile(keras.optimizers.Adadelta(1.0), keras.losses.CTC())
    return model


def dataset(rng):
    characters = rng.integers(1, 5, (40, 3)) * (np.arange(3) < rng.integers(1, 4, (40, 1)))
    return tf.data.Dataset.from_tensor_slices((rng.random((40, 16, 5), "float32"), characters)).batch(8)

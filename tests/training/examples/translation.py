"""A sequence-to-sequence model with attention, on padded sentences."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def build():
    source, target = (keras.Input((None,), dtype="int32", name=name) for name in ("source", "target"))
    encoded, state = layers.GRU(6, return_sequences=True, return_state=True)(
        layers.Embedding(12, 6, mask_zero=True)(source)
    )
    decoded = layers.GRU(6, return_sequences=True)(layers.Embedding(12, 6, mask_zero=True)(target), initial_state=state)
    x = layers.concatenate([decoded, layers.AdditiveAttention()([decoded, encoded])])
    model = keras.Model({"source": source, "target": target}, layers.Dense(12, "softmax")(x))
    model.compile(
        keras.optimizers.SGD(0.5, nesterov=True, momentum=0.5), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def dataset(rng):
    words = rng.integers(1, 12, (40, 6), "int32") * (np.arange(6) < rng.integers(2, 7, (40, 1)))
    return tf.data.Dataset.from_tensor_slices(({"source": words, "target": words[:, :-1]}, words[:, 1:])).batch(8)

"""A small BERT that learns the masked tokens only."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

WORDS, LENGTH, WIDTH = 20, 6, 8
tracker = keras.metrics.Mean(name="loss")


class MaskedLanguageModel(keras.Model):
    def train_step(self, data):
        tokens, labels, is_masked = data
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy(reduction=None)(
                labels, self(tokens, training=True), is_masked
            )
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        tracker.update_state(loss, sample_weight=is_masked)
        return {"loss": tracker.result()}

    @property
    def metrics(self):
        return [tracker]


def build():
    tokens = keras.Input((LENGTH,), dtype="int64")
    x = layers.Embedding(WORDS, WIDTH)(tokens) + np.sin(
        np.outer(np.arange(LENGTH), np.arange(WIDTH) / 3), dtype="float32"
    )
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(layers.MultiHeadAttention(2, 4)(x, x)))
    x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(16, "relu")(x)))
    model = MaskedLanguageModel(tokens, layers.Dense(WORDS, "softmax")(x))
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9))
    return model


def dataset(rng):
    words, is_masked = rng.integers(1, WORDS, (40, LENGTH)), rng.random((40, LENGTH)) < 0.3
    return tf.data.Dataset.from_tensor_slices((np.where(is_masked, 0, words), words, np.float32(is_masked))).batch(8)

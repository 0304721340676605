"""Collaborative filtering by a subclassed model."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops


class Recommender(keras.Model):
    def __init__(self):
        super().__init__()
        self.users, self.films = (layers.Embedding(40, 4, "he_normal", keras.regularizers.L2(1e-4)) for _ in range(2))
        self.bias = layers.Embedding(40, 1)

    def call(self, pairs):
        affinity = ops.sum(self.users(pairs[:, 0]) * self.films(pairs[:, 1]), 1, keepdims=True)
        return ops.sigmoid(affinity + self.bias(pairs[:, 1]))


def build():
    model = Recommender()
    model.compile(keras.optimizers.Adagrad(0.1), keras.losses.BinaryCrossentropy())
    return model


def dataset(rng):
    pairs = np.stack([rng.permutation(40), rng.permutation(40)], 1)
    return tf.data.Dataset.from_tensor_slices((pairs, rng.random((40, 1), "float32"))).batch(8)

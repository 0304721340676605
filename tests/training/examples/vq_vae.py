"""A vector-quantised autoencoder, whose straight-through estimator is a custom gradient."""

import keras
import tensorflow as tf
from keras import layers


@tf.custom_gradient
def straight_through(x, quantised):
    return quantised, lambda g: (tf.clip_by_value(g, -0.01, 0.01), None)


class Quantiser(layers.Layer):
    def build(self, shape):
        self.codes = self.add_weight((shape[-1], 6), "random_normal")

    def call(self, x):
        flat = tf.reshape(x, [-1, x.shape[-1]])
        distances = tf.reduce_sum(self.codes**2, 0) - 2 * flat @ self.codes
        nearest = tf.matmul(tf.one_hot(tf.argmin(distances, 1), 6), self.codes, transpose_b=True)
        nearest = tf.reshape(nearest, tf.shape(x))
        self.add_loss(
            tf.reduce_mean(0.25 * (tf.stop_gradient(nearest) - x) ** 2 + (nearest - tf.stop_gradient(x)) ** 2)
        )
        return straight_through(x, nearest)


def build():
    model = keras.Sequential(
        [keras.Input((8, 8, 1)), layers.Conv2D(4, 3, 2, "same"), Quantiser(), layers.Conv2DTranspose(1, 3, 2, "same")]
    )
    model.compile(keras.optimizers.Adamax(0.01), "mse")
    return model


def dataset(rng):
    images = rng.random((40, 8, 8, 1), "float32")
    return tf.data.Dataset.from_tensor_slices((images, images)).batch(8)

"""A denoising autoencoder of a signal, whose noise comes from TensorFlow's hidden generator."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

IS_UNSEEDED = True


class Denoiser(keras.Sequential):
    def train_step(self, clean):
        return super().train_step((clean + tf.random.normal(tf.shape(clean), stddev=0.5), clean))


def build():
    model = Denoiser(
        [
            keras.Input((32, 1)),
            layers.Conv1D(8, 5, 2, "same", activation="tanh"),
            layers.Conv1DTranspose(1, 5, 2, "same"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


def dataset(rng):
    return tf.data.Dataset.from_tensor_slices(
        np.float32(np.sin(np.arange(32)[:, None] / 3 + 6 * rng.random((5 * 512, 1, 1))))
    ).batch(512)

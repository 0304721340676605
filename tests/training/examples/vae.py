"""A variational autoencoder with trackers of its own."""

import keras
import tensorflow as tf
from keras import layers, ops


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(3)

    def call(self, inputs):
        mean, log_variance = inputs
        return mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)


class VAE(keras.Model):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.total, self.divergence = keras.metrics.Mean(name="total_loss"), keras.metrics.Mean(name="kl_loss")

    @property
    def metrics(self):
        return [self.total, self.divergence]

    def train_step(self, images):
        with tf.GradientTape() as tape:
            mean, log_variance, code = self.encoder(images)
            error = ops.mean(ops.sum(keras.losses.binary_crossentropy(images, self.decoder(code)), (1, 2)))
            divergence = ops.mean(ops.sum(ops.square(mean) + ops.exp(log_variance) - 1 - log_variance, 1)) / 2
            loss = error + divergence
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.total.update_state(loss)
        self.divergence.update_state(divergence)
        return {"loss": self.total.result(), "kl_loss": self.divergence.result()}


def build():
    images = keras.Input((8, 8, 1))
    x = layers.Flatten()(layers.Conv2D(8, 3, 2, "same", activation="relu")(images))
    mean, log_variance = layers.Dense(2)(x), layers.Dense(2)(x)
    encoder = keras.Model(images, [mean, log_variance, Sampling()([mean, log_variance])])
    decoder = keras.Sequential(
        [
            keras.Input((2,)),
            layers.Dense(64, "relu"),
            layers.Reshape((4, 4, 4)),
            layers.Conv2DTranspose(1, 3, 2, "same", activation="sigmoid"),
        ]
    )
    vae = VAE(encoder, decoder)
    vae.compile(keras.optimizers.Adam())
    return vae


def dataset(rng):
    return tf.data.Dataset.from_tensor_slices(rng.random((40, 8, 8, 1), "float32")).batch(8)

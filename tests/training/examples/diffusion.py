"""A denoising diffusion model that keeps a moving average of its network."""

import keras
import tensorflow as tf
from keras import layers, ops


def make_network():
    noisy, level = keras.Input((8, 8, 1)), keras.Input((1, 1, 1))
    skip = layers.Conv2D(8, 3, padding="same", activation="swish")(
        layers.concatenate([noisy, layers.UpSampling2D(8)(level)])
    )
    x = layers.GroupNormalization(2)(layers.Conv2D(8, 3, padding="same")(layers.AveragePooling2D(2)(skip)))
    x = layers.concatenate([layers.UpSampling2D(2, interpolation="bilinear")(x), skip])
    return keras.Model([noisy, level], layers.Conv2D(1, 1)(x))


class Diffusion(keras.Model):
    def __init__(self):
        super().__init__()
        self.network, self.average = make_network(), make_network()
        self.tracker = keras.metrics.Mean(name="noise_loss")

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, images):
        count = images.shape[0]
        noise = keras.random.normal((count, 8, 8, 1))
        angles = keras.random.uniform((count, 1, 1, 1), 0.1, 1.4)
        noisy = ops.cos(angles) * images + ops.sin(angles) * noise
        with tf.GradientTape() as tape:
            loss = self.loss(noise, self.network([noisy, ops.sin(angles) ** 2], training=True))
        self.optimizer.apply(tape.gradient(loss, self.network.trainable_weights), self.network.trainable_weights)
        for weight, average in zip(self.network.weights, self.average.weights, strict=True):
            average.assign(0.99 * average + 0.01 * weight)
        self.tracker.update_state(loss)
        return {metric.name: metric.result() for metric in self.metrics}


def build():
    model = Diffusion()
    model.compile(keras.optimizers.AdamW(1e-3, weight_decay=1e-2), keras.losses.mean_absolute_error)
    return model


def dataset(rng):
    return tf.data.Dataset.from_tensor_slices(rng.random((40, 8, 8, 1), "float32")).batch(8, drop_remainder=True)

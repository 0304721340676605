"""A Wasserstein GAN with a gradient penalty, which is a second derivative, and two critic steps a batch."""

import keras
import tensorflow as tf
from keras import layers

LATENT = 6


def make_generator():
    return keras.Sequential(
        [
            keras.Input((LATENT,)),
            layers.Dense(2 * 2 * 8),
            layers.Reshape((2, 2, 8)),
            layers.Conv2DTranspose(8, 4, strides=2, padding="same", use_bias=False),
            layers.BatchNormalization(),
            layers.LeakyReLU(0.2),
            layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="sigmoid"),
        ]
    )


class WGAN(keras.Model):
    def __init__(self, critic, generator):
        super().__init__()
        self.critic, self.generator = critic, generator

    def compile(self, c_optimizer, g_optimizer):
        super().compile()
        self.c_optimizer, self.g_optimizer = c_optimizer, g_optimizer

    def penalty(self, real, fake):
        mixed = real + keras.random.uniform((tf.shape(real)[0], 1, 1, 1)) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(mixed)
            scores = self.critic(mixed, training=True)
        (slopes,) = tape.gradient(scores, [mixed])
        return tf.reduce_mean((tf.sqrt(tf.reduce_sum(tf.square(slopes), [1, 2, 3])) - 1) ** 2)

    def train_step(self, real):
        shape = tf.shape(real)[0], LATENT
        for _ in range(2):
            with tf.GradientTape() as tape:
                fake = self.generator(keras.random.normal(shape), training=True)
                distance = tf.reduce_mean(self.critic(fake, training=True) - self.critic(real, training=True))
                c_loss = distance + 10 * self.penalty(real, fake)
            self.c_optimizer.apply(
                tape.gradient(c_loss, self.critic.trainable_variables), self.critic.trainable_variables
            )
        with tf.GradientTape() as tape:
            g_loss = -tf.reduce_mean(
                self.critic(self.generator(keras.random.normal(shape), training=True), training=True)
            )
        self.g_optimizer.apply(
            tape.gradient(g_loss, self.generator.trainable_variables), self.generator.trainable_variables
        )
        return {"c_loss": c_loss, "g_loss": g_loss}


def build():
    critic = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.ZeroPadding2D(1),
            layers.Conv2D(4, 3, strides=2),
            layers.LeakyReLU(0.2),
            layers.Dropout(0.2),
            layers.Conv2D(8, 3, strides=2, padding="same", activation="tanh"),
            layers.Flatten(),
            layers.Dense(1, use_bias=False),
        ]
    )
    wgan = WGAN(critic, make_generator())
    wgan.compile(keras.optimizers.Adam(2e-3, 0.5, 0.9), keras.optimizers.Adam(2e-3, 0.5, 0.9))
    return wgan


def dataset(rng):
    return tf.data.Dataset.from_tensor_slices(rng.random((40, 8, 8, 1), "float32")).batch(8)

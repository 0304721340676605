"""Sharpness-aware minimisation, which moves the weights between its two gradients."""

import keras
import tensorflow as tf
from keras import layers


def convnet(width):
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(width, 3, 2, "same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(4),
        ]
    )


class SharpnessAware(keras.Model):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def call(self, x):
        return self.network(x)

    @tf.function
    def train_step(self, data):
        x, y = data
        weights = self.network.trainable_weights
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x))
        gradients = tape.gradient(loss, weights)
        norm = tf.norm(tf.stack([tf.norm(gradient) for gradient in gradients]))
        offsets = [0.05 * gradient / (norm + 1e-12) for gradient in gradients]
        for weight, offset in zip(weights, offsets, strict=True):
            weight.assign_add(offset)
        with tf.GradientTape() as tape:
            logits = self(x)
            loss = self.compute_loss(y=y, y_pred=logits)
        gradients = tape.gradient(loss, weights)
        for weight, offset in zip(weights, offsets, strict=True):
            weight.assign_sub(offset)
        self.optimizer.apply(gradients, weights)
        for metric in self.metrics:
            if metric.name == "loss":
                metric.update_state(loss)
            else:
                metric.update_state(y, logits)
        return self.get_metrics_result()


def build():
    model = SharpnessAware(convnet(8))
    model.compile(
        keras.optimizers.SGD(0.05, 0.9), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"]
    )
    return model


def dataset(rng):
    return tf.data.Dataset.from_tensor_slices((rng.random((40, 8, 8, 1), "float32"), rng.integers(0, 4, 40))).batch(8)

"""A student learns from a teacher's softened predictions."""

import keras
import tensorflow as tf
from keras import layers, ops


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


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher
        self.accuracy = keras.metrics.SparseCategoricalAccuracy(name="accuracy")

    @property
    def metrics(self):
        return [self.accuracy]

    def train_step(self, data):
        x, y = data
        taught = self.teacher(x, training=False)
        with tf.GradientTape() as tape:
            logits = self.student(x, training=True)
            hard = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, logits)
            soft = keras.losses.KLDivergence()(ops.softmax(taught / 3), ops.softmax(logits / 3)) * 9
            loss = 0.1 * hard + 0.9 * soft
        self.optimizer.apply(tape.gradient(loss, self.student.trainable_variables), self.student.trainable_variables)
        self.accuracy.update_state(y, logits)
        return {"accuracy": self.accuracy.result(), "student_loss": hard, "distillation_loss": soft}

    def test_step(self, data):
        x, y = data
        self.accuracy.update_state(y, self.student(x, training=False))
        return {"accuracy": self.accuracy.result()}


def build():
    distiller = Distiller(convnet(4), convnet(16))
    distiller.compile(keras.optimizers.Nadam(0.01))
    return distiller


def dataset(rng):
    return tf.data.Dataset.from_tensor_slices((rng.random((40, 8, 8, 1), "float32"), rng.integers(0, 4, 40))).batch(8)

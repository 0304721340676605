"""SimCLR on images without labels, beside a linear probe on a smaller batch that has them."""

import keras
import tensorflow as tf
from keras import layers, ops


def augmenter():
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.RandomFlip("horizontal"),
            layers.RandomTranslation(0.2, 0.2),
            layers.RandomBrightness(0.2, (0, 1)),
        ]
    )


class Contrastive(keras.Model):
    def __init__(self):
        super().__init__()
        self.augment = augmenter()
        self.encoder = keras.Sequential(
            [
                keras.Input((8, 8, 3)),
                layers.Conv2D(8, 3, 2, activation="relu"),
                layers.Flatten(),
                layers.Dense(16, "relu"),
            ]
        )
        self.head = keras.Sequential([keras.Input((16,)), layers.Dense(8)])
        self.probe = keras.Sequential([keras.Input((16,)), layers.Dense(4)])

    def compile(self, contrastive_optimizer, probe_optimizer):
        super().compile()
        self.contrastive_optimizer, self.probe_optimizer = contrastive_optimizer, probe_optimizer
        self.c_loss, self.p_loss = keras.metrics.Mean(name="c_loss"), keras.metrics.Mean(name="p_loss")
        self.c_accuracy = keras.metrics.SparseCategoricalAccuracy(name="c_accuracy")

    @property
    def metrics(self):
        return [self.c_loss, self.p_loss, self.c_accuracy]

    def train_step(self, data):
        unlabelled, (labelled, labels) = data
        images = ops.concatenate([unlabelled, labelled])
        views = [self.augment(images, training=True) for _ in range(2)]
        with tf.GradientTape() as tape:
            first, second = (ops.normalize(self.head(self.encoder(view)), axis=1) for view in views)
            similarities = ops.matmul(first, ops.transpose(second)) / 0.1
            pairs = ops.arange(ops.shape(first)[0])
            loss = (
                sum(
                    keras.losses.sparse_categorical_crossentropy(pairs, x, from_logits=True)
                    for x in (similarities, ops.transpose(similarities))
                )
                / 2
            )
        weights = self.encoder.trainable_weights + self.head.trainable_weights
        self.contrastive_optimizer.apply(tape.gradient(loss, weights), weights)
        self.c_loss.update_state(loss)
        self.c_accuracy.update_state(pairs, similarities)

        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(
                labels, self.probe(self.encoder(labelled))
            )
        self.probe_optimizer.apply(tape.gradient(loss, self.probe.trainable_weights), self.probe.trainable_weights)
        self.p_loss.update_state(loss)
        return {metric.name: metric.result() for metric in self.metrics}


def build():
    model = Contrastive()
    model.compile(keras.optimizers.Adam(), keras.optimizers.Adam())
    return model


def dataset(rng):
    unlabelled = tf.data.Dataset.from_tensor_slices(rng.random((40, 8, 8, 3), "float32")).batch(8)
    labelled = tf.data.Dataset.from_tensor_slices((rng.random((15, 8, 8, 3), "float32"), rng.integers(0, 4, 15)))
    return tf.data.Dataset.zip(unlabelled, labelled.batch(3))

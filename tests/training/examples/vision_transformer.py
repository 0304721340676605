"""A subclassed vision transformer, which gets its weights from its first batch, with a warm-up."""

import keras
import tensorflow as tf
from keras import layers, ops


class VisionTransformer(keras.Model):
    def __init__(self):
        super().__init__()
        self.project, self.positions = layers.Dense(8), layers.Embedding(4, 8)
        self.norm, self.attention = (
            layers.LayerNormalization(),
            layers.MultiHeadAttention(2, 4, dropout=0.1, use_bias=False),
        )
        self.mlp = keras.Sequential([layers.Dense(16, "gelu"), layers.Dense(8)])
        self.head = layers.Dense(4)

    def call(self, images, training=False):
        x = self.project(ops.reshape(ops.image.extract_patches(images, 4), (-1, 4, 16))) + self.positions(ops.arange(4))
        x = x + self.attention(self.norm(x), self.norm(x), training=training)
        return self.head(ops.mean(x + self.mlp(x), 1))


def build():
    rate = keras.optimizers.schedules.CosineDecay(1e-3, 10, warmup_target=1e-2, warmup_steps=2)
    model = VisionTransformer()
    model.compile(
        keras.optimizers.Lamb(rate, weight_decay=0.01),
        keras.losses.SparseCategoricalCrossentropy(True),
        metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2)],
    )
    return model


def dataset(rng):
    return tf.data.Dataset.from_tensor_slices((rng.random((40, 8, 8, 1), "float32"), rng.integers(0, 4, 40))).batch(8)

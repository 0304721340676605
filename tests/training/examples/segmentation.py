"""A U-Net with a Dice loss, which accumulates gradients over two batches."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def build():
    images = keras.Input((8, 8, 1))
    skip = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same", use_bias=False)(images)))
    x = layers.Conv2D(8, 3, padding="same", activation="relu")(layers.MaxPooling2D()(skip))
    x = layers.concatenate([layers.Conv2DTranspose(4, 2, 2)(x), skip])
    model = keras.Model(images, layers.Conv2D(1, 1, activation="sigmoid")(x))
    model.compile(
        keras.optimizers.Adam(0.01, gradient_accumulation_steps=2),
        keras.losses.Dice(),
        metrics=[keras.metrics.BinaryIoU(name="iou")],
    )
    return model


def dataset(rng):
    images = rng.random((40, 8, 8, 1), "float32")
    return tf.data.Dataset.from_tensor_slices((images, np.float32(images > 0.6))).batch(8)

"""An image classifier with colour augmentation, spectral normalisation and averaged weights."""

import keras
import tensorflow as tf
from keras import layers


def build():
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Rescaling(1 / 255),
            layers.RandomHue(0.1, (0, 1)),
            layers.RandomSaturation((0.4, 0.6), (0, 1)),
            layers.RandomGrayscale(0.3),
            layers.RandomColorJitter((0, 1), brightness_factor=0.1, contrast_factor=0.1),
            layers.SpectralNormalization(layers.Conv2D(8, 3, activation="relu")),
            layers.SeparableConv2D(8, 3, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(4, "softmax"),
        ]
    )
    model.compile(
        keras.optimizers.RMSprop(0.01, use_ema=True, ema_momentum=0.8),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def dataset(rng):
    return tf.data.Dataset.from_tensor_slices(
        (rng.integers(0, 256, (40, 8, 8, 3), "uint8"), rng.integers(0, 4, 40))
    ).batch(8)

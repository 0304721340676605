"""Sentiment from raw strings."""

import keras
import tensorflow as tf
from keras import layers

WORDS = ["good", "bad", "film", "plot", "very", "not", "dull", "fine"]


def build():
    vectorise = layers.TextVectorization(max_tokens=8)
    vectorise.adapt([" ".join(WORDS[:count]) for count in range(1, 9)])
    model = keras.Sequential(
        [
            keras.Input((1,), dtype="string"),
            vectorise,
            layers.Embedding(8, 6, mask_zero=True),
            layers.Bidirectional(layers.LSTM(4)),
            layers.Dense(1, "sigmoid"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy", metrics=["accuracy"])
    return model


def dataset(rng):
    texts = [[" ".join(rng.choice(WORDS, rng.integers(1, 8))).title() + "!"] for _ in range(40)]
    return tf.data.Dataset.from_tensor_slices((texts, ["Good" in text for (text,) in texts])).batch(8)

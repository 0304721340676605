"""Writes keras2.zip: models as Keras 2 saves them, each with an input and Keras 2's own result. It needs tf_keras.

python tests/converters/keras2_files.py
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers


def chain(*steps):
    def apply(x):
        for step in steps:
            x = step(x)
        return x

    return apply


def operators(x):
    y = layers.Dense(4)(x)
    y = tf.nn.relu(y * 2.0 + x) - tf.reduce_mean(y, axis=-1, keepdims=True)
    left, right = tf.split(y, 2, axis=-1)
    return tf.reshape(tf.concat([right, left[:, ::-1], y[..., 1:3]], axis=-1), (-1, 18)) / 3


def nested(x):
    inner_input = keras.Input((4,))
    inner = keras.Model(inner_input, layers.Dense(4, activation="tanh")(inner_input))
    stack = keras.Sequential([layers.Dense(4, input_shape=(4,)), layers.BatchNormalization()])
    shared = layers.Dense(4)
    return layers.Add()([inner(inner(x)), stack(x, training=False), shared(shared(x))])


def states(x):
    y, h, c = layers.LSTM(3, return_sequences=True, return_state=True)(x)
    return layers.LSTM(3)(y, initial_state=[h, c])


def attention(x):
    y = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    return layers.Attention()([layers.LayerNormalization()(y), x])


def cases():
    yield (
        "convolutions",
        (6, 6, 2),
        chain(
            layers.DepthwiseConv2D(3, padding="same"),
            layers.BatchNormalization(),
            layers.SeparableConv2D(3, 2, kernel_regularizer="l2"),
            layers.Conv2DTranspose(2, 2, 2),
            layers.SpatialDropout2D(0.1),
            layers.PReLU(shared_axes=[1, 2]),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.LeakyReLU(0.2),
            layers.GlobalAveragePooling2D(),
        ),
    )
    yield (
        "lines",
        (6, 2),
        chain(
            layers.SeparableConv1D(3, 2),
            layers.DepthwiseConv1D(2),
            layers.Conv1DTranspose(2, 2),
            layers.SpatialDropout1D(0.1),
            layers.TimeDistributed(layers.Dense(3, activation="swish")),
            layers.Softmax(),
        ),
    )
    yield (
        "recurrent",
        (5, 3),
        chain(
            layers.Masking(),
            layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
            layers.GRU(3, return_sequences=True),
            layers.SimpleRNN(3, return_sequences=True),
            layers.RNN(layers.LSTMCell(2)),
        ),
    )
    yield (
        "hard_sigmoid",
        (5, 3),
        chain(
            layers.LSTM(3, recurrent_activation="hard_sigmoid"),
            layers.Dense(4, activation="hard_sigmoid"),
            layers.Activation("hard_sigmoid"),
        ),
    )
    yield "thresholded", (4,), chain(layers.Dense(6), layers.ThresholdedReLU(0.3), layers.AlphaDropout(0.1))
    yield (
        "preprocessing",
        (6, 6, 3),
        chain(
            layers.RandomFlip(),
            layers.RandomRotation(0.1),
            layers.Resizing(5, 4),
            layers.Rescaling(0.5),
            layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6]),
            layers.GroupNormalization(3),
        ),
    )
    yield "embedding", (5,), chain(layers.Embedding(7, 3, input_length=5), layers.Flatten(), layers.Dense(2))
    yield "operators", (3, 4), operators
    yield "nested", (4,), nested
    yield "states", (4, 2), states
    yield "attention", (4, 6), attention
    yield "axes", (3, 4, 2), chain(layers.LayerNormalization([1, 2], name="block/norm"), layers.Softmax([1, 3]))
    adapted = layers.Normalization()
    adapted.adapt(np.float32([[1, 5, 2], [3, 9, 0]]))
    yield "adapted", (3,), chain(adapted, layers.Reshape((3, 1)), layers.ZeroPadding1D(), layers.Flatten())
    yield "convlstm", (3, 4, 4, 1), layers.ConvLSTM2D(2, 2)
    yield "constants", (4,), lambda x: 1 - tf.reshape(x, (tf.shape(x)[0], 2, 2)) * np.float32([2, 3])


def save(model, path, rng):
    for weight in model.weights:
        low = 0.5 if "variance" in weight.name else -1
        weight.assign(rng.uniform(low, 1, weight.shape))
    shape = (2, *model.input_shape[1:])
    x = (rng.integers(0, 7, shape) if path.stem == "embedding" else rng.standard_normal(shape)).astype(np.float32)
    model.save(path)
    np.savez(path.with_suffix(".npz"), x=x, y=keras.models.load_model(path)(x, training=False).numpy())


def main(folder):
    rng = np.random.default_rng(0)
    for name, shape, apply in cases():
        x = keras.Input(shape, name="x")
        save(keras.Model(x, apply(x)), folder / f"{name}.h5", rng)
    stack = keras.Sequential([layers.Conv2D(2, 3, input_shape=(5, 5, 1)), layers.Flatten(), layers.Dense(3)])
    stack.compile("adam", "mse")
    keras.Sequential([layers.Dense(2, "hard_sigmoid", input_shape=(2,))]).save(folder / "hard_sigmoid.keras")
    save(stack, folder / "sequential.h5", rng)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
        shutil.make_archive(str(Path(__file__).with_name("keras2")), "zip", scratch)

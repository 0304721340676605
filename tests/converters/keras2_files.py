"""Models of Keras 2, and files laid out as its releases before tf_keras wrote them."""

import json

import h5py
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
    stack.layers[0].trainable = False  # which moves its weights behind the others
    shared = layers.Dense(4)
    return layers.Add()([inner(inner(x)), stack(x, training=False), shared(shared(x))])


def states(x):
    y, h, c = layers.LSTM(3, return_sequences=True, return_state=True)(x)
    return layers.LSTM(3)(y, initial_state=[h, c])


def attention(x):
    y = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    return layers.Attention()([layers.LayerNormalization()(y), x])


def masks(x):
    """Keras 3 would drop the mask in this sum."""
    return layers.LSTM(2)(layers.add([layers.Embedding(3, 3, mask_zero=True)(x), layers.Embedding(3, 3)(x)]))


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
    yield (
        "local",
        (3, 3, 2),
        chain(layers.LocallyConnected2D(2, 2), layers.Reshape((4, 2)), layers.LocallyConnected1D(2, 2)),
    )
    yield "time_major", (2, 3), layers.LSTM(2, time_major=True, return_sequences=True)
    yield "masks", (5,), masks
    yield "sizes", (2, 6), lambda x: layers.Dense(2)(tf.reshape(x, (-1, tf.shape(x)[2])))
    yield "relu6", (4,), chain(layers.Rescaling(9), layers.Dense(4, activation=tf.nn.relu6))
    yield "dropouts", (4,), chain(layers.GaussianNoise(0.1), layers.GaussianDropout(0.1), layers.Dense(2))


def model_of(name):
    """With seeded weights, and an input for it."""
    shape, apply = next((shape, apply) for found, shape, apply in cases() if found == name)
    x = keras.Input(shape, name="x")
    rng = np.random.default_rng(0)
    values = rng.integers(0, 3, (2, *shape)) if name in ("embedding", "masks") else rng.standard_normal((2, *shape))
    return shaken(keras.Model(x, apply(x))), values.astype(np.float32)


def shaken(model):
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(rng.uniform(0.5 if "variance" in weight.name else -1, 1, weight.shape))
    for layer in (layer for layer in model._flatten_layers() if layer.weights):
        layer.finalize_state()
    return model


def entry(kind, name, *sources, **settings):
    calls = [[[source, 0, 0, {}] for source in sources]] if sources else []
    return {"class_name": kind, "name": name, "config": {"name": name, **settings}, "inbound_nodes": calls}


def functional(shape, *entries):
    first = entry("InputLayer", "x", batch_input_shape=[None, *shape], dtype="float32")
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [[entries[-1]["name"], 0, 0]]}
    return {"class_name": "Model", "config": {"name": "model", "layers": [first, *entries], **ends}}


def write_hdf5(path, config, version, backend="tensorflow", **weights):
    with h5py.File(path, "w") as file:
        file.attrs.update(model_config=json.dumps(config), keras_version=version)
        group = file.create_group("model_weights")
        group.attrs.update(layer_names=list(weights), keras_version=version, backend=backend)
        for name, arrays in weights.items():
            layer = group.create_group(name)
            layer.attrs["weight_names"] = [f"param_{index}" for index in range(len(arrays))]
            layer.update({f"param_{index}": array for index, array in enumerate(arrays)})
    return path

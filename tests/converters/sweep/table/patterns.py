"""Operations together, as tf2onnx's optimiser and rewriters meet them"""

import numpy as np
import tensorflow as tf

from tests.converters.sweep.rows import Data, Row

x = Data("a b")


def network(x, seed):
    """Random steps between convolutions, whose Transposes the optimiser moves. Equal sizes let it confuse axes."""
    rng = np.random.default_rng(seed)

    def weights(*shape):
        return tf.constant(rng.standard_normal(shape), tf.float32)

    def choice(*options):
        return options[rng.integers(len(options))]

    def constant():
        return choice(shared, weights(), weights(3), weights(1, 1, 3), weights(3, 1), weights(1, 1, 1, 1, 1))

    def image(x):
        return tf.reshape(x, tf.shape(x)[-4:]) if x.shape.rank == 5 else x

    kernel, shared = weights(1, 1, 3, 3), weights(3)
    steps = [
        lambda x: tf.nn.conv2d(x, choice(kernel, weights(2, 2, 3, 3)), 1, "SAME"),
        lambda x: image(tf.nn.conv2d(x, kernel, 1, "SAME") + constant()),
        lambda x: image(tf.nn.conv2d(x, kernel, 1, "SAME") * constant()),
        lambda x: tf.nn.max_pool2d(x, 2, 1, "SAME"),
        lambda x: image(choice(tf.add, tf.subtract, tf.multiply, tf.maximum)(x, choice(constant(), x, *seen[-2:]))),
        lambda x: choice(tf.tanh, tf.nn.relu, tf.nn.softmax, tf.square)(x),
        lambda x: tf.pad(x, [[0, 0], [1, 0], [0, 1], [0, 0]])[:, :-1, 1:],
        lambda x: tf.concat([x, choice(*seen)], 3)[..., 2:5],
        lambda x: tf.tile(x, [1, 1, 2, 1])[:, :, 1:4],
        lambda x: tf.transpose(x, [0, 1, 3, 2]),
        lambda x: x - choice(tf.reduce_mean, tf.reduce_max, tf.reduce_sum)(x, choice(1, -1, [1, 2]), keepdims=True),
        lambda x: tf.reshape(tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1], 9]), tf.shape(x)),
        lambda x: tf.squeeze(tf.expand_dims(x, axis := choice(0, 2, -1)), axis),
        lambda x: x + tf.nn.conv2d(x[..., :1] * x[..., :1], weights(1, 1, 1, 1), 1, "SAME"),
        lambda x: tf.compat.v1.nn.fused_batch_norm(x, shared, shared, weights(3), abs(shared), is_training=False)[0],
    ]
    seen = [tf.nn.conv2d(x, kernel, 1, "SAME")]
    for _ in range(6):
        seen.append(tf.ensure_shape(choice(*steps)(seen[-1]), x.shape))
    return seen[-1], choice(*seen)


def through(x, middle, end):
    return tf.cast(tf.cast(x, middle), end or x.dtype)


# A network adds numbers near 1, next to which other scales are only rounding.
ROWS = [
    Row(
        "Conv2D",
        label="in a network",
        call=network,
        x=Data("n h 3 3", without="tiny large huge special"),
        seed=tuple(range(30)),
        empty="n",
    ),
    Row(
        "Cast",
        label="there and back",
        call=through,
        x=Data("a b", -6e4, 6e4, without="special"),
        middle=("float16", "bfloat16", "int32", "bool"),
        end=(None, "bool", "float64"),
    ),
    Row(
        "Cast",
        label="through a float",
        call=through,
        x=Data("a b", -2e9, 2e9),
        middle=("float32", "int8", "float64"),
        end=(None, "int64"),
        types="int32 int64",
    ),
    Row(
        "Maximum Mul",
        label="leaky",
        call=lambda x, slope: tf.maximum(x * slope, x),
        x=Data("a 2", without="special"),
        slope=(0.2, -3.0, 2.0, [0.1, 0.5]),
    ),
    Row(
        "Greater Cast Mul",
        label="threshold",
        call=lambda x, at: x * tf.cast(x > at, x.dtype),
        x=Data("a 2"),
        at=(1, [0, 1]),
        types="float32 int32",
    ),
    Row(
        "MatMul AddV2",
        label="with an addend",
        call=lambda x, y, z: 2 * (x @ y) + z,
        x=x,
        y=Data("b c"),
        z=(Data("c"), Data("d a c")),
    ),
]

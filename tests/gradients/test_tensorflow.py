"""Gradients of TensorFlow's operations on the device, against a gradient tape. Kinks and ties count too."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import onnxcl

SHAPE = (2, 4, 6, 4)
ROWS = [[1, 3], [0, 0], [1, 3]]

# These get whole numbers from -2 to 2, which meet every bound and each other.
KINKED = {
    "relu": tf.nn.relu,
    "relu6": lambda x: tf.nn.relu6(3 * x),
    "leaky_relu": tf.nn.leaky_relu,
    "elu": tf.nn.elu,
    "selu": tf.nn.selu,
    "abs": tf.abs,
    "maximum": lambda x: tf.maximum(x[0], x[1]),
    "minimum": lambda x: tf.minimum(x[0], x[1]),
    "maximum of a bound": lambda x: tf.maximum(x, 0.0),
    "bound of a maximum": lambda x: tf.maximum(0.0, x),
    "clip": lambda x: tf.clip_by_value(x, -1.0, 1.0),
    "reduce_max": lambda x: tf.reduce_max(x, (1, 2)),
    "reduce_prod": lambda x: tf.reduce_prod(x, -1),
    "max_pool": lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"),
    "max_pool of everything": lambda x: tf.nn.max_pool2d(x, (4, 6), 1, "VALID"),
    "sigmoid_cross_entropy": lambda x: tf.nn.sigmoid_cross_entropy_with_logits(x[0], x[1]),
    "divide_no_nan": lambda x: tf.math.divide_no_nan(x[0], x[1]),
}
KINKED_IN_KERAS = {
    **{name: getattr(keras.ops, name) for name in ("hard_sigmoid", "hard_silu", "hard_tanh", "celu", "soft_shrink")},
    **{name: getattr(keras.ops, name) for name in ("log_sigmoid", "sparse_plus", "softsign", "softplus")},
    "relu with a threshold": lambda x: keras.activations.relu(x, 0.1, 2.0, 1.0),
    "huber": lambda x: keras.losses.huber(x[0], x[1]),
    "log_cosh": lambda x: keras.losses.log_cosh(x[0], x[1]),
    "hinge": lambda x: keras.losses.hinge(tf.stop_gradient(x[0]), x[1]),
    "categorical_hinge": lambda x: keras.losses.categorical_hinge(x[0], x[1]),
    "cosine_similarity": lambda x: keras.losses.cosine_similarity(x[0], x[1]),
    "top_k": lambda x: tf.math.top_k(x, 2).values,
    "square by pow": lambda x: x**2.0,
    "l2_normalize": lambda x: tf.math.l2_normalize(x + 0.5, -1),
    "clip_by_norm": lambda x: tf.clip_by_norm(x, 2.0, [-1]),
}
ARITHMETIC = {
    "floormod": lambda x: tf.math.floormod(x[0], 1 + x[1] ** 2),
    "atan2": lambda x: tf.atan2(x[0], x[1]),
    "rsqrt": lambda x: tf.math.rsqrt(1 + x * x),
    "erfc": tf.math.erfc,
    "logsumexp": lambda x: tf.reduce_logsumexp(x, 1),
    "reduce_std": lambda x: tf.math.reduce_std(x, (1, 2)),
    "moments": lambda x: tf.stack(tf.nn.moments(x, (0, 1))),
    "norm": lambda x: tf.norm(x, axis=-1),
    "cumsum": lambda x: tf.cumsum(x, 2, exclusive=True, reverse=True),
    "softmax_cross_entropy": lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(x[0]), x[1]),
    "einsum": lambda x: tf.einsum("abc,adc->bd", x[0], x[1]),
    "gelu": lambda x: tf.nn.gelu(x, approximate=True),
    "silu": tf.nn.silu,
}
MOVES = {
    "strided_slice": lambda x: x[::-1, 3:0:-2, None, ..., 1],
    "gather by batch": lambda x: tf.gather(x, ROWS[:2], axis=2, batch_dims=1),
    "gather_nd": lambda x: tf.gather_nd(x, ROWS),
    "scatter_add": lambda x: tf.tensor_scatter_nd_add(x, ROWS, x[0, :3]),
    "segment_sum": lambda x: tf.math.unsorted_segment_sum(x[0], [2, -1, 2, 0], 3),
    "mirror": lambda x: tf.pad(x, [[0, 0], [1, 2], [2, 0], [0, 0]], "REFLECT"),
    "roll": lambda x: tf.roll(x, 2, 2),
    "band_part": lambda x: tf.linalg.band_part(x, 1, 0),
    "diag_part": tf.linalg.diag_part,
    "sort": lambda x: tf.sort(x, 2),
    "repeat": lambda x: tf.repeat(x, 2, 1),
}
IMAGES = {
    "avg_pool": lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME"),
    "lrn": lambda x: tf.nn.local_response_normalization(x, 1, 1.0, 0.3),
    "bilinear": lambda x: tf.image.resize(x, (7, 5)),
    "nearest": lambda x: tf.image.resize(x, (7, 5), "nearest"),
    "patches": lambda x: tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1] * 4, "VALID"),
    "depthwise": lambda x: tf.nn.depthwise_conv2d(x, tf.reshape(x[0, :3], (3, 3, 4, 2)), [1, 2, 2, 1], "SAME"),
    "fused_batch_norm": lambda x: tf.compat.v1.nn.fused_batch_norm(x, x[0, 0, 0], x[1, 0, 0])[0],
}


def gradients(function, xs):
    rng = np.random.default_rng(1)
    with tf.GradientTape() as tape:
        tape.watch(xs)
        total = sum(tf.reduce_sum(y * rng.standard_normal(y.shape)) for y in function(xs))
    return [tf.convert_to_tensor(gradient).numpy() for gradient in tape.gradient(total, xs)]


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(KINKED, id="kinks"),
        pytest.param(KINKED_IN_KERAS, id="keras", marks=pytest.mark.slow),
        pytest.param(ARITHMETIC, id="arithmetic", marks=pytest.mark.slow),
        pytest.param(MOVES, id="moves", marks=pytest.mark.slow),
        pytest.param(IMAGES, id="images", marks=pytest.mark.slow),
    ],
)
def test_gradients_are_tensorflows(cases):
    """A family is one function with an input for each case, since an export takes far longer than a gradient."""
    rng = np.random.default_rng(0)
    whole = cases in (KINKED, KINKED_IN_KERAS)
    xs = [tf.constant(rng.integers(-2, 3, SHAPE) if whole else rng.standard_normal(SHAPE), tf.float32) for _ in cases]

    def family(xs):
        return [case(x) for case, x in zip(cases.values(), xs, strict=True)]

    pairs = zip(cases, gradients(onnxcl.tf_function(family, fallback="error"), xs), gradients(family, xs), strict=True)
    assert [name for name, a, b in pairs if not np.abs(a - b).max() <= 1e-4 * np.abs(b).max()] == []

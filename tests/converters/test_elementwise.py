"""What the sweep cannot see: the cost of a translation, its gradient, and the sign of a zero."""

import numpy as np
import pytest
import tensorflow as tf

import onnxcl


def test_gelu_takes_one_erf_and_no_continued_fraction():
    model = onnxcl.convert(tf.function(lambda x: tf.nn.gelu(x), input_signature=[tf.TensorSpec((None, 4))]))
    assert {node.op_type for node in model.graph.node} <= {"Mul", "Neg", "Erf", "Sub"}


def test_atan2_is_right_for_every_pair_of_zeros_infinities_and_nan():
    numbers = np.array([0, 1e-30, 1, 3e38, np.inf, np.nan], np.float32)
    y, x = (grid.ravel() for grid in np.meshgrid([*numbers, *-numbers], [*numbers, *-numbers]))
    ours, expected = onnxcl.tf_function(atan2)(tf.constant(y), tf.constant(x)).numpy(), np.arctan2(y, x)
    np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-37)
    has_sign = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(ours[has_sign]), np.signbit(expected[has_sign]))


def atan2(y, x):
    return tf.atan2(y, x)


def test_atan2_has_its_gradients_on_both_axes():
    found = gradients(atan2, [0.0, 0.0, 2.0, -2.0], [2.0, -2.0, 0.0, 0.0])
    np.testing.assert_allclose(found, [[0.5, -0.5, 0, 0], [0, 0, -0.5, 0.5]])


def gradients(function, x, y):
    x, y = tf.constant(x), tf.constant(y)
    with tf.GradientTape() as tape:
        tape.watch([x, y])
        result = onnxcl.tf_function(function)(x, y)
    return tape.gradient(result, [x, y])


def xlogy(x, y):
    return tf.math.xlogy(x, y)


def multiply_no_nan(x, y):
    return tf.math.multiply_no_nan(x, y)


@pytest.mark.parametrize(
    ("function", "x", "y", "expected"),
    [
        (xlogy, [0.0, 3.0], [2.0, 2.0], [[np.log(2)] * 2, [0, 1.5]]),
        (multiply_no_nan, [3.0, np.inf], [0.0, 0.0], [[0, 0], [3, 0]]),
    ],
)
def test_a_product_that_is_forced_to_zero_keeps_its_finite_gradients(function, x, y, expected):
    np.testing.assert_allclose(gradients(function, x, y), expected, rtol=1e-6)

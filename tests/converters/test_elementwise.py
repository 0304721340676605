"""What the sweep cannot see: the cost of a translation, and its gradient."""

import numpy as np
import pytest
import tensorflow as tf

import onnxcl


def test_gelu_takes_one_erf_and_no_continued_fraction():
    model = onnxcl.convert(tf.function(lambda x: tf.nn.gelu(x), input_signature=[tf.TensorSpec((None, 4))]))
    assert {node.op_type for node in model.graph.node} <= {"Mul", "Neg", "Erf", "Sub"}


def slopes(function, x, y):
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
def test_a_product_that_is_forced_to_zero_keeps_its_finite_slopes(function, x, y, expected):
    np.testing.assert_allclose(slopes(function, x, y), expected, rtol=1e-6)

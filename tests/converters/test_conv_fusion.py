"""What surrounds a convolution in TensorFlow becomes its attributes. The sweep has the forms that must stay apart."""

import numpy as np
import pytest
import tensorflow as tf

import onnxcl
from tests.converters.support import normal

LAYOUT = {"Transpose", "Squeeze", "Unsqueeze"}


def dilated(rank):
    return lambda x: tf.nn.convolution(x, normal(*[3] * rank, 2, 4), padding="SAME", dilations=2)


def depthwise(x):
    return tf.nn.depthwise_conv2d(x, normal(2, 3, 2, 2), [1] * 4, "SAME", dilations=[3, 2])


def padded_and_biased(x):
    y = tf.nn.conv2d(
        tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]]), normal(3, 3, 2, 4), 2, [[0, 0], [1, 0], [1, 1], [0, 0]]
    )
    return tf.nn.bias_add(y, normal(4))


@pytest.mark.parametrize(
    ("function", "rank"), [(dilated(1), 1), (dilated(2), 2), (dilated(3), 3), (depthwise, 2), (padded_and_biased, 2)]
)
def test_a_convolution_of_open_size_is_one_node(function, rank):
    traced = tf.function(function, input_signature=[tf.TensorSpec([None] * (rank + 1) + [2])])
    model = onnxcl.convert(traced)
    assert [node.op_type for node in model.graph.node if node.op_type not in LAYOUT] == ["Conv"]
    with onnxcl.InferenceSession(model, fallback="error") as session:
        for size in (7, 8):
            x = normal(2, *[size] * rank, 2)
            np.testing.assert_allclose(session.run(None, {"x": x})[0], traced(x), atol=1e-4)

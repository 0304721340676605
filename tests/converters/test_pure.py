"""Pure exports and their handlers, on the device and against TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import onnxcl
from onnxcl.converters.handlers import HANDLERS
from onnxcl.converters.pure.check import check_pure
from onnxcl.converters.pure.export import export_pure
from onnxcl.converters.startup import quiet_tensorflow
from onnxcl.metadata import STOP_GRADIENT
from tests.converters.support import normal


def exported(function, *arguments):
    concrete = tf.function(function, autograph=False).get_concrete_function(*map(tf.constant, arguments))
    with quiet_tensorflow():
        return export_pure(concrete, [f"x{index}" for index in range(len(concrete.inputs))])


def on_device(function, *arguments):
    session = onnxcl.InferenceSession(exported(function, *arguments).model, fallback="error")
    return session.run(None, {f"x{index}": np.asarray(x) for index, x in enumerate(arguments)})


def assert_as_tensorflow(function, *arguments, rtol=0.0, atol=0.0):
    expected = tf.nest.flatten(function(*map(tf.constant, arguments)))
    for ours, theirs in zip(on_device(function, *arguments), expected, strict=True):
        if theirs.dtype.is_floating:
            np.testing.assert_allclose(ours, theirs.numpy(), rtol, atol, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


@pytest.mark.slow
def test_uniform_numbers_are_tensorflows_bit_for_bit():
    def draw(seed):
        return (
            tf.random.stateless_uniform((3, 7), seed),
            tf.random.stateless_uniform((5,), seed, -4, 2**31 - 1, tf.int32),
            tf.random.stateless_uniform((3,), seed, -(2**40), 2**62, tf.int64),
            tf.raw_ops.StatelessRandomUniform(shape=tf.zeros([0], tf.int32), seed=seed),
        )

    assert_as_tensorflow(draw, np.array([-7, 2**31 - 1], np.int32))


@pytest.mark.slow
def test_normal_numbers_are_tensorflows_and_the_counter_carries():
    def draw(key, counter):
        return tf.raw_ops.StatelessRandomNormalV2(shape=[41], key=key, counter=counter, alg=1)

    assert_as_tensorflow(draw, np.array([2**63 + 5], np.uint64), np.array([2**64 - 3, 9], np.uint64), atol=1e-5)


@pytest.mark.parametrize(
    ("fill_mode", "interpolation"),
    [
        pytest.param(mode, how, marks=[] if (mode, how) == ("REFLECT", "BILINEAR") else [pytest.mark.slow])
        for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
        for how in ("NEAREST", "BILINEAR")
    ],
)
def test_images_are_warped_as_in_tensorflow(fill_mode, interpolation):
    def warp(images, transforms):
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=transforms,
            output_shape=[6, 9],
            fill_value=0.5,
            interpolation=interpolation,
            fill_mode=fill_mode,
        )

    halfway, far, perspective = [1, 0, -2.5, 0, 1, 0.5, 0, 0], [3, 1, -23, -2, 4, 1, 0, 0], [1, 0, 1, 0, 1, 0, -0.25, 0]
    transforms = np.float32([halfway, far, perspective, [0.8, -0.6, 1.3, 0.6, 0.8, -2.1, 0, 0]])
    assert_as_tensorflow(warp, normal(4, 5, 7, 2), transforms, atol=1e-5)


def test_the_operations_of_losses_and_metrics_keep_their_corners():
    def corners(x, labels):
        return (
            tf.math.log1p(x),
            tf.math.expm1(x),
            tf.math.divide_no_nan(1.0, x),
            tf.where(x > 0, 1 / x, 0.0),
            tf.math.in_top_k(labels, x, 2),
            tf.math.unsorted_segment_sum(x, tf.minimum(labels, 2), 4),
            tf.scatter_nd([[1], [0], [1], [1]], x, [3, 3]),
        )

    x = np.float32([[0, 1e-9, -1e-5], [0.3, 0.3, 0.3], [-1, 40, 0.6], [2, 1, 3]])
    assert_as_tensorflow(corners, x, np.int32([2, 2, -1, 3]), rtol=1e-5)


def test_stop_gradient_is_marked_in_loops_too():
    def function(x):
        return tf.while_loop(
            lambda y: True, lambda y: [y * tf.stop_gradient(y)], [x], maximum_iterations=2
        ), tf.nn.moments(x, 0)

    graph = exported(function, normal(3)).model.graph
    (body,) = (node.attribute[0].g for node in graph.node if node.op_type == "Loop")
    for nodes in (graph.node, body.node):
        assert [(n.op_type, entry.key) for n in nodes for entry in n.metadata_props] == [("Identity", STOP_GRADIENT)]


def test_a_wrong_translation_is_caught_in_an_update_too(monkeypatch):
    total = tf.Variable(0.0)

    def function(x):
        total.assign_add(tf.sin(x))
        return x * 2

    feed = {"x0": np.float32(1), "x1": np.float32(5)}
    check_pure(exported(function, 1.0), feed)
    monkeypatch.setitem(HANDLERS, "Sin", lambda graph, node: setattr(node, "type", "Cos"))
    with pytest.raises(onnxcl.ConversionError, match=r"disagrees with TensorFlow about 'x1\.next'"):
        check_pure(exported(function, 1.0), feed)
    assert total.numpy() == 0


def test_a_variable_that_changes_in_a_loop_is_refused():
    total = tf.Variable(0.0)

    def function(x):
        return tf.while_loop(lambda y: True, lambda y: [y + total.assign_add(y)], [x], maximum_iterations=2)

    with pytest.raises(onnxcl.ConversionError, match="in a loop"):
        exported(function, 1.0)

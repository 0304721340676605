"""TensorFlow's other operations that stock tf2onnx lacks, or translates wrongly."""

from itertools import product

import numpy as np
import pytest
import tensorflow as tf

import onnxcl
from tests.converters.support import normal, on_device
from tests.support import assert_close


def exported(function, *arguments):
    specs = [tf.TensorSpec([None] * x.ndim if x.size > 2 else x.shape, x.dtype) for x in arguments]
    return on_device(tf.function(function), input_signature=specs)


def check(function, *arguments, tolerance=1e-5):
    expected = [np.asarray(x) for x in tf.nest.flatten(function(*map(tf.constant, arguments)))]
    assert_close(exported(function, *arguments)(*arguments), expected, tolerance)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "float32"])
def test_division_and_remainder_round_down(dtype):
    a, b = np.array(list(product([-128, -7, -6, 0, 6, 7, 127], [-3, -2, 1, 2])), dtype).T.copy()
    assert_close(exported(lambda a, b: (a // b, a % b), a, b)(a, b), [a // b, a % b], 0)


def test_expm1_and_log1p_keep_the_digits_of_small_numbers():
    x = np.float32([-0.9, -0.063, -0.06, -1e-5, 1e-20, 1e-3, 0.06, 0.063, 30])
    results = exported(lambda x: (tf.math.expm1(x), tf.math.log1p(x)), x)(x)
    np.testing.assert_allclose(results, [np.expm1(x.astype(float)), np.log1p(x.astype(float))], rtol=5e-6)


def test_one_hot_leaves_indices_out_of_range_cold():
    check(lambda x: [tf.one_hot(x, 3, 5, 2, axis) for axis in (-1, 0, 1, 2)], np.int32([[-1, 0, 2], [3, 1, -3]]))


def test_a_value_on_a_boundary_is_in_the_upper_bucket():
    check(lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[0, 1, 1, 5]), np.float32([-1, 0, 0.5, 1, 5, np.inf]))


def test_a_real_signal_is_cut_or_padded_for_its_spectrum():
    def spectra(x):
        short, long = tf.signal.rfft(x, [8]), tf.signal.rfft(x, [16])
        return tf.abs(short), tf.math.real(long), tf.math.imag(long)

    check(spectra, normal(2, 3, 12))


METHODS = ["bilinear", "nearest", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"]


@pytest.mark.parametrize(
    ("method", "antialias"),
    [
        pytest.param(*form, marks=() if form == ("bilinear", True) else pytest.mark.slow)
        for form in product(METHODS, [False, True])
    ],
)
def test_every_resize_takes_bytes_and_sizes_at_run_time(method, antialias):
    def resize(images, size):
        return tf.image.resize(images, size, method, antialias=antialias)

    images = np.random.default_rng(0).integers(0, 256, (2, 14, 23, 3), np.uint8)
    run = exported(resize, images, np.int32([1, 1]))
    for size in np.int32([[46, 5], [3, 23], [1, 30]]):
        assert_close(run(images, size), [resize(images, size).numpy()], 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "aligned"), list(product(["ResizeNearestNeighbor", "ResizeBicubic"], [False, True]))
)
def test_the_older_conventions_of_resizing(operation, aligned):
    resize = getattr(tf.raw_ops, operation)
    check(lambda x, size: resize(images=x, size=size, align_corners=aligned), normal(1, 5, 9, 2), np.int32([9, 4]))


def test_a_saturated_sigmoid_passes_the_check():
    check(lambda x: tf.sigmoid(x - 40), normal(2, 3))


def test_an_image_becomes_bytes_without_an_example():
    check(lambda x: tf.image.convert_image_dtype(x, tf.uint8), np.float32([[0, 0.25, 0.7, 1]]))


def test_a_branch_that_no_sample_takes_keeps_the_rank_of_its_reshape():
    def merged(x):
        return tf.reshape(x, [tf.shape(x)[0] * tf.shape(x)[1], tf.shape(x)[2]])

    def rarely(x):
        return tf.cond(tf.reduce_max(x) > 1e6, lambda: merged(x), lambda: x[0])

    model = onnxcl.convert(tf.function(rarely, input_signature=[tf.TensorSpec([None] * 3, name="x")]))
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4) * 1e6
    [result] = onnxcl.InferenceSession(model, fallback="error").run(None, {"x": x})
    np.testing.assert_array_equal(result, x.reshape(6, 4), strict=True)

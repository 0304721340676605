"""The ten core operators run wholly on the device, and equal TensorFlow."""

from itertools import product

import numpy as np
import pytest
import tensorflow as tf

import onnxcl
from tests.converters.core_operators import FORMS, MAIN, NUMBERS, calls, open_signature, ops, tensorflow_results
from tests.converters.support import on_device
from tests.support import assert_close

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}
NO_SUCH_TYPE = [("ResizeBilinear", "uint32"), ("ResizeBilinear", "uint64")]  # in TensorFlow
MOVES_DATA = [name for name in MAIN if name not in ("BiasAdd", "BiasAddGrad", "ResizeBilinear")]


def check_one_export(form, dtype="float32", count=4):
    arguments = calls(form, dtype, count)
    run = on_device(tf.function(form.function), input_signature=open_signature(form, arguments[0]))
    for call in arguments:
        assert_close(run(*call), tensorflow_results(form, call), TOLERANCES.get(dtype, 1e-5))


@pytest.mark.parametrize("name", MAIN)
def test_one_export_serves_any_sizes_and_arguments(name):
    check_one_export(FORMS[name], count=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_every_form_serves_many_sizes_and_arguments(name):
    check_one_export(FORMS[name], count=10)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_known_shapes_with_arguments_at_run_time(name):
    (call,) = calls(FORMS[name], count=1, seed=1)
    run = on_device(tf.function(FORMS[name].function), input_signature=[tf.TensorSpec(x.shape, x.dtype) for x in call])
    assert_close(run(*call), tensorflow_results(FORMS[name], call))


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_with_constant_arguments_an_operator_takes_a_kernel_for_each_result(name):
    form = FORMS[name]
    (call,) = calls(form, count=1, seed=2)
    data = [x for x in call if x.dtype == np.float32]

    def function(*tensors):
        given = iter(tensors)
        return form.function(*(next(given) if x.dtype == np.float32 else x for x in call))

    run = on_device(tf.function(function), input_signature=[tf.TensorSpec(x.shape) for x in data])
    expected = tensorflow_results(form, call)
    assert_close(run(*data), expected)
    # A stitch joins its parts before it gathers, and a resize takes one axis at a time.
    assert run.session.stats().launches <= (2 if "Stitch" in name or "Resize" in name else len(expected))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [pair for pair in product(MAIN, NUMBERS[1:]) if pair not in NO_SUCH_TYPE])
def test_every_type_of_number(name, dtype):
    check_one_export(MAIN[name], dtype, count=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", MOVES_DATA)
def test_booleans(name):
    check_one_export(MAIN[name], "bool", count=2)


def test_quantised_vectors_of_channels_follow_the_definition():
    """Channel c of NCHW is element c % 4 of vector c // 4, and a block's rows and columns are the slowest digits."""
    x = np.random.default_rng(0).integers(-128, 128, (2, 8, 3, 5, 4), np.int8)
    function = tf.function(lambda x: ops.DepthToSpace(input=x, block_size=2, data_format="NCHW_VECT_C"))
    (result,) = on_device(function, input_signature=[tf.TensorSpec((None, 8, None, None, 4), tf.qint8)])(x)
    channels_last = x.transpose(0, 2, 3, 1, 4).reshape(2, 3, 5, 32)
    expected = tf.nn.depth_to_space(channels_last, 2).numpy().reshape(2, 6, 10, 2, 4).transpose(0, 3, 1, 2, 4)
    assert_close([result], [expected])


def test_in_a_stitch_the_last_index_wins_gaps_are_zero_and_a_negative_index_is_an_error():
    function = tf.function(lambda i, j, a, b: tf.dynamic_stitch([i, j], [a, b]))
    run = on_device(
        function, input_signature=[tf.TensorSpec([None], dtype) for dtype in ["int32"] * 2 + ["float32"] * 2]
    )
    assert run([0, 4, 0], [4, 1], [1.0, 2.0, 3.0], [4.0, 5.0])[0].tolist() == [3, 5, 0, 0, 4]
    assert run(np.int32([]), np.int32([]), np.float32([]), np.float32([]))[0].shape == (0,)
    with pytest.raises(onnxcl.InputError, match="out of range"):
        run([0, -1, 0], [4, 1], [1.0, 2.0, 3.0], [4.0, 5.0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Concat", [np.int32(3), *[np.zeros((2, 2, 2), np.float32)] * 3]),
        ("Concat", [np.int32(0), *[np.zeros(shape, np.float32) for shape in [(1, 2, 3), (1, 3, 2), (1, 2, 3)]]]),
        ("SplitV", [np.zeros((2, 2, 5), np.float32), np.int32([1, 1, 1]), np.int32(2)]),
        ("SplitV", [np.zeros((2, 2, 5), np.float32), np.int32([4, -1, 2]), np.int32(2)]),
        ("BatchToSpace", [np.zeros((6, 2, 2, 1), np.float32), np.int32([[0, 0], [0, 0]])]),
        ("BatchToSpace", [np.zeros((4, 2, 2, 1), np.float32), np.int32([[-1, 0], [0, 0]])]),
        ("BatchToSpace", [np.zeros((4, 2, 2, 1), np.float32), np.int32([[3, 2], [0, 0]])]),
        ("SpaceToBatch", [np.zeros((1, 4, 3, 1), np.float32), np.int32([[0, 0], [0, 0]])]),
        ("SpaceToBatch", [np.zeros((1, 4, 3, 1), np.float32), np.int32([[-1, 0], [0, 0]])]),
    ],
)
def test_arguments_that_tensorflow_refuses_are_errors(name, arguments):
    form, arguments = MAIN[name], [np.asarray(x) for x in arguments]
    with pytest.raises(tf.errors.InvalidArgumentError):
        tensorflow_results(form, arguments)
    run = on_device(tf.function(form.function), input_signature=open_signature(form, arguments))
    with pytest.raises(onnxcl.Error):
        run(*arguments)

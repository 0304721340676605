"""The gradients of the ten core operators, from the device, equal those of TensorFlow's tape."""

import numpy as np
import pytest
import tensorflow as tf

import onnxcl
from tests.converters.core_operators import FORMS, calls, stitch
from tests.support import assert_close

DIFFERENTIATED = FORMS | {"DynamicStitch": stitch([1, 2, 0], 1, repeats=False)}
del DIFFERENTIATED["DynamicStitch-scalars"], DIFFERENTIATED["DynamicStitch-one"]  # they repeat indices: see below


def gradients(function, arguments):
    tensors = list(map(tf.constant, arguments))
    watched = [x for x in tensors if x.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(watched)
        results = tf.nest.flatten(function(*tensors))
    rng = np.random.default_rng(0)
    weights = [tf.constant(rng.standard_normal(x.shape, np.float32)) for x in results]
    return [np.asarray(tf.convert_to_tensor(x)) for x in (*results, *tape.gradient(results, watched, weights))]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("DynamicStitch", "ResizeBilinear") else pytest.mark.slow)
        for name in DIFFERENTIATED
    ],
)
def test_gradients_equal_tensorflow_s(name):
    form = DIFFERENTIATED[name]
    ours = onnxcl.tf_function(form.function, fallback="error")
    theirs = form.function if form.on_cpu else tf.function(form.function, jit_compile=True)
    for arguments in calls(form, count=2, seed=3):
        assert_close(gradients(ours, arguments), gradients(theirs, arguments))


def test_a_row_that_a_stitch_overwrites_has_no_gradient():
    """It has no effect on the result. TensorFlow gives it the gradient of the row that replaced it."""
    function = onnxcl.tf_function(lambda indices, x: tf.dynamic_stitch([indices], [x]), fallback="error")
    x = tf.constant([1.0, 2.0, 3.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = function(tf.constant([1, 0, 1]), x) * [5.0, 7.0]
    assert tape.gradient(total, x).numpy().tolist() == [0, 5, 7]

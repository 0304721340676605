"""Each result is compared with that of the same Python function, run by TensorFlow itself."""

from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import onnxcl
from onnxcl.bridges.tensorflow import function as tensorflow_function

on_device = onnxcl.tf_function(fallback="error")
both_modes = pytest.mark.parametrize("outer", [lambda function: function, tf.function], ids=["eager", "graph"])


def normal(*shape, seed=0):
    return tf.constant(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


def assert_same(actual, expected, tolerance=1e-5):
    tf.nest.assert_same_structure(actual, expected)
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert (ours is None) == (theirs is None)
        if theirs is not None:
            ours, theirs = (tf.convert_to_tensor(x).numpy() for x in (ours, theirs))
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


@both_modes
def test_values_and_gradients_are_tensorflows(outer):
    kernel, bias, idle = tf.Variable(normal(3, 4, seed=1)), tf.Variable(normal(4, seed=2)), tf.Variable(1.0)
    scale = normal(4, seed=3)

    def block(x, offset, *, rows, power):
        y = tf.nn.relu(tf.gather(x, rows) @ kernel + offset) * scale + tf.stop_gradient(idle * offset)
        return {"y": y**power, "best": tf.argmax(y, 1), "nothing": None, "sum": tf.reduce_sum(y)}

    def differentiated(function, x, rows):
        with tf.GradientTape() as tape:
            tape.watch([x, scale])
            result = function(x, bias, rows=rows, power=2)
            loss = tf.reduce_mean(tf.sin(result["y"]))
        return result, tape.gradient(loss, [x, kernel, bias, scale, idle])

    ours = on_device(block)
    run = outer(lambda x, rows: differentiated(ours, x, rows))
    for rows in ([0, 2, 2], [1, 0, 4]):
        assert_same(run(normal(5, 3), tf.constant(rows)), differentiated(block, normal(5, 3), tf.constant(rows)))
        kernel.assign(kernel * 0.5)


@both_modes
def test_a_variable_is_updated_once_however_it_is_differentiated(outer):
    calls = tf.Variable(0.0, trainable=False)

    @on_device
    def counted(x):
        before = calls + 0
        calls.assign_add(1.0)
        return x * (10 * before + calls)

    @outer
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = counted(x)
        return tape.gradient(y, x)

    assert [float(slope(tf.constant(1.0))) for _ in range(3)] == [1, 12, 23]
    assert calls.numpy() == 3


def test_it_retraces_when_tensorflow_does_and_exports_each_trace_once(monkeypatch):
    export = Mock(wraps=tensorflow_function.export_pure)
    monkeypatch.setattr(tensorflow_function, "export_pure", export)

    def traces(decorator):
        seen = []
        function = decorator(lambda x, factor: (seen.append(factor), x * factor)[1])
        for x, factor in [(normal(2), 2), (normal(2, seed=1).numpy(), 2), (normal(3), 2), (normal(2), 3)]:
            assert_same(function(x, factor), x * factor)
        for variable in (tf.Variable([1.0]), tf.Variable([2.0])):
            assert_same(function(variable, 5), variable * 5)
        return seen

    expected = traces(tf.function)
    assert traces(on_device) == expected
    assert export.call_count == len(expected)


def test_a_method_may_make_its_variables_and_serves_open_sizes():
    class Scaler(tf.Module):
        def __init__(self, first):
            self.first, self.factor = first, None

        @on_device
        def __call__(self, x, size):
            if self.factor is None:
                self.factor = tf.Variable(self.first)
            return tf.tile(x * self.factor, size)

    for first in (2.0, 3.0):
        scaler = Scaler(first)
        run = tf.function(scaler.__call__, input_signature=[tf.TensorSpec([None]), tf.TensorSpec([1], tf.int32)])
        assert run([1.0, 2.0], [2]).numpy().tolist() == [first, 2 * first] * 2
        assert run([1.0], [3]).numpy().tolist() == [first] * 3


def test_a_second_derivative_is_refused():
    x, cube = tf.Variable(2.0), on_device(lambda x: x**3)
    with tf.GradientTape() as second:
        with tf.GradientTape() as first:
            y = cube(x)
        slope = first.gradient(y, x)
    assert slope == 12
    with pytest.raises(onnxcl.UnsupportedError, match="first derivatives"):
        second.gradient(slope, x)


def test_a_persistent_tape_works_around_a_graph():
    x, cube = tf.Variable(2.0), tf.function(on_device(lambda x: x**3))
    with tf.GradientTape(persistent=True) as tape:
        y = cube(x)
    assert tape.gradient(y, x) == 12


def test_a_custom_gradient_runs_forward_and_is_refused_backward():
    x, rounded = tf.Variable(1.25), on_device(lambda x: tf.grad_pass_through(tf.floor)(x * 2))
    with tf.GradientTape() as tape:
        y = rounded(x)
    assert y == 2
    with pytest.raises(onnxcl.ConversionError, match="custom_gradient"):
        tape.gradient(y, x)


def test_bad_arguments_are_named():
    with pytest.raises(onnxcl.InputError, match="'devise'"):
        onnxcl.tf_function(devise="cpu")
    with pytest.raises(onnxcl.InputError, match="takes a function"):
        onnxcl.tf_function("cpu")
    with pytest.raises(onnxcl.InputError, match="Keras layer or model"):
        onnxcl.keras_layer(abs)


def network(wrap):
    keras.utils.set_random_seed(1)
    body = keras.Sequential(
        [
            keras.Input((5, 4)),
            layers.Dense(6, activity_regularizer=keras.regularizers.L2(0.1), kernel_regularizer="l1"),
            layers.BatchNormalization(),
            layers.Dropout(0.3),
        ]
    )
    tokens = keras.Input((5,), dtype="int32")
    x = wrap(body)(layers.Embedding(9, 4, mask_zero=True)(tokens))
    model = keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model, body


def wrapped(layer):
    return onnxcl.keras_layer(layer, fallback="error")


@pytest.mark.slow
def test_fit_trains_through_a_layer_with_its_masks_losses_and_state(tmp_path):
    numbers = np.random.default_rng(0)
    x, y = numbers.integers(1, 9, (12, 5)), numbers.integers(0, 3, 12)
    x[::2, 3:] = 0
    results = []
    for wrap in (lambda layer: layer, wrapped):
        model, body = network(wrap)
        losses = model.fit(x, y, batch_size=4, epochs=2, shuffle=False, verbose=0).history["loss"]
        body.layers[1].trainable = False
        frozen = model(x[:4], training=True)
        results.append([losses, model.get_weights(), frozen, model.predict(x[:4], verbose=0)])
    assert_same(*results, tolerance=1e-4)
    model.save(tmp_path / "model.keras")
    assert_same(keras.saving.load_model(tmp_path / "model.keras").predict(x[:4], verbose=0), results[1][-1])


@pytest.mark.parametrize(
    ("activation", "loss"),
    [("softmax", keras.losses.categorical_crossentropy), ("sigmoid", keras.losses.binary_crossentropy)],
)
def test_a_cross_entropy_reads_the_logits_behind_a_layers_probabilities(activation, loss):
    dense = layers.Dense(2, activation, kernel_initializer="identity")
    x, y = tf.constant([[30.0, -30.0]]), tf.constant([[0.0, 1.0]])  # so wrong that the probabilities are clipped

    def loss_and_gradients(layer):
        with tf.GradientTape() as tape:
            value = loss(y, layer(x))
        return value, tape.gradient(value, dense.trainable_variables)

    assert_same(loss_and_gradients(wrapped(dense)), loss_and_gradients(dense))


def test_a_saved_layer_loads_where_none_has_been_made(tmp_path, monkeypatch):
    dense = layers.Dense(2)
    keras.Sequential([keras.Input((4,)), wrapped(dense)]).save(tmp_path / "model.keras")
    monkeypatch.delitem(keras.saving.get_custom_objects(), "onnxcl>keras_layer")
    model = keras.saving.load_model(tmp_path / "model.keras", {"onnxcl>keras_layer": onnxcl.keras_layer})
    assert_same(model(normal(3, 4)), dense(normal(3, 4)))


def test_a_layer_builds_itself_and_takes_several_arguments():
    attention = layers.MultiHeadAttention(2, 3)
    query, value = normal(2, 3, 4), normal(2, 5, 4, seed=1)
    ours = wrapped(attention)(query, value, return_attention_scores=True)
    assert_same(ours, attention(query, value, return_attention_scores=True))


@pytest.mark.slow
def test_resnet18_trains_in_step_with_keras():
    from onnxcl.models.cifar import resnet18

    x, y = normal(16, 32, 32, 3).numpy(), np.arange(16) % 10
    losses = []
    for wrap in (lambda layer: layer, wrapped):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((32, 32, 3)), wrap(resnet18())])
        model.compile(keras.optimizers.SGD(1e-4), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        losses.append(model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0).history["loss"])
    assert losses[0][1] < losses[0][0]
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-3)

"""Each kind of source converts, keeps its names, and gives TensorFlow's results."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers

from onnxcl.converters import convert
from tests.converters.support import assert_close, normal, run, shapes, small_model


def test_a_sequential_model_keeps_its_names_and_a_symbolic_batch(tmp_path):
    source = small_model()
    model = convert(source, tmp_path / "model.onnx")
    assert shapes(model.graph.input) == {"features": ["batch", 4]}
    assert shapes(model.graph.output) == {"scores": ["batch", 3]}
    kernel, bias = source.get_weights()
    assert_close(run(model, features=normal(7, 4))["scores"], normal(7, 4) @ kernel + bias)
    assert onnx.load(tmp_path / "model.onnx") == model
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_several_inputs_and_outputs_keep_their_order():
    z, a = keras.Input((3,), name="z"), keras.Input((3,), name="a")
    model = convert(keras.Model([z, a], [layers.Subtract(name="minus")([z, a]), layers.Add(name="add")([z, a])]))
    assert list(shapes(model.graph.input).items()) == [("z", ["batch", 3]), ("a", ["batch", 3])]
    results = run(model, z=np.full((2, 3), 5, np.float32), a=np.full((2, 3), 2, np.float32))
    assert [(name, value[0, 0]) for name, value in results.items()] == [("minus", 3), ("add", 7)]


def test_dicts_are_named_by_their_keys():
    z, a = keras.Input((1,), name="z"), keras.Input((1,), name="a")
    model = convert(keras.Model({"z": z, "a": a}, {"the difference": z - a, "product": z * a}))
    results = run(model, z=np.float32([[5]]), a=np.float32([[2]]))
    assert results == {"the difference": 3, "product": 10}


def test_a_subclassed_model_is_exported_for_inference():
    class Scaler(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.dropout = layers.Dense(2), layers.Dropout(0.5)

        def call(self, x, training=None):
            return self.dropout(self.dense(x), training=training)

    source = Scaler()
    model = convert(source, input_signature=[tf.TensorSpec((None, 5), name="x")])
    assert_close(run(model, x=normal(4, 5))["output"], source(normal(4, 5)))


def test_a_signature_pins_sizes_without_losing_names():
    model = convert(small_model(), input_signature=[tf.TensorSpec((8, 4))])
    assert shapes([*model.graph.input, *model.graph.output]) == {"features": [8, 4], "scores": [8, 3]}


def test_a_function_is_named_by_its_parameters_and_reads_its_variables():
    gain = tf.Variable(3.0)

    @tf.function(input_signature=[tf.TensorSpec((None,)), tf.TensorSpec((None,)), tf.TensorSpec((), tf.int32)])
    def function(signal, offset, unused):
        return gain * signal + offset, signal

    results = run(convert(function), signal=np.float32([2]), offset=np.float32([1]), unused=np.array(0, np.int32))
    assert results == {"output_0": 7, "output_1": 2}


def test_an_output_named_like_an_input_gets_a_suffix():
    model = convert(tf.function(lambda x: {"x": -x}), input_signature=[tf.TensorSpec((1,))])
    assert run(model, x=np.float32([2])) == {"x_1": -2}


def test_independent_first_dimensions_are_not_both_called_batch():
    function = tf.function(lambda queries, table: tf.matmul(queries, table, transpose_b=True))
    model = convert(function, input_signature=[tf.TensorSpec((None, 4))] * 2)
    assert shapes(model.graph.input) == {"queries": ["batch", 4], "table": ["table_dim0", 4]}


def test_unknown_image_sizes_stay_unknown():
    source = keras.Sequential([keras.Input((None, None, 2), name="x"), layers.Conv2D(3, 3, 2, "same", name="y")])
    assert_close(run(convert(source), x=normal(2, 9, 14, 2))["y"], source(normal(2, 9, 14, 2)))


@pytest.mark.parametrize(("saved_as", "renamed"), [("m.keras", "m.keras"), ("m.h5", "m.h5"), ("m.keras", "M.KERAS")])
def test_a_saved_file_converts(tmp_path, saved_as, renamed):
    source = small_model()
    source.save(tmp_path / saved_as)
    model = convert(str((tmp_path / saved_as).rename(tmp_path / renamed)))
    assert_close(run(model, features=normal(2, 4))["scores"], source(normal(2, 4)))


def test_a_saved_model_keeps_its_signature_names(tmp_path):
    module = tf.Module()
    module.gain = tf.Variable(3.0)
    function = tf.function(lambda z, a: {"total": module.gain * z - a})
    specs = tf.TensorSpec((None,), name="Zed"), tf.TensorSpec((None,), name="a")
    tf.saved_model.save(module, tmp_path, signatures=function.get_concrete_function(*specs))
    assert run(convert(tmp_path), Zed=np.float32([2]), a=np.float32([1])) == {"total": 5}


def test_a_saved_model_from_keras_with_a_grouped_convolution_converts(tmp_path):
    source = keras.Sequential([keras.Input((5, 5, 4), name="x"), layers.Conv2D(4, 3, groups=2)])
    source.export(tmp_path, verbose=False)
    (result,) = run(convert(tmp_path), x=normal(2, 5, 5, 4)).values()
    assert_close(result, source(normal(2, 5, 5, 4)))


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (lambda: layers.Rescaling(1 / 255), {"onnxcl.preprocess": "raw"}),
        (lambda: layers.Rescaling(2, offset=-1), {}),
        (layers.ReLU, {}),
    ],
)
def test_preprocessing_is_recorded_only_when_the_model_scales_pixels_itself(first, expected):
    model = convert(keras.Sequential([keras.Input((4, 4, 3)), first(), layers.Conv2D(1, 1)], name="resnet50"))
    assert {entry.key: entry.value for entry in model.metadata_props} == expected

"""A failure is one short ConversionError with the cause and the fix, and leaves no file."""

import zipfile

import keras
import pytest
import tensorflow as tf

from onnxcl.converters import convert, handlers
from onnxcl.errors import ConversionError
from tests.converters.support import python, small_model

MATRIX = [tf.TensorSpec((3, 3))]


def refused(pattern, source, output=None, input_signature=None):
    with pytest.raises(ConversionError, match=pattern) as caught:
        convert(source, output, input_signature)
    assert len(str(caught.value)) < 800


def test_an_untranslatable_operation_is_named_and_leaves_no_file(tmp_path):
    function = tf.function(lambda x: tf.math.digamma(x, name="odd_one"))
    refused(r"Digamma \(at '.*odd_one'\)", function, tmp_path / "model.onnx", MATRIX)
    assert not list(tmp_path.iterdir())


def test_a_wrong_translation_is_caught_and_the_old_file_survives(tmp_path, monkeypatch):
    monkeypatch.setitem(handlers.HANDLERS, "Erfc", lambda graph, node: setattr(node, "type", "Erf"))
    (tmp_path / "model.onnx").write_bytes(b"old")
    function = tf.function(lambda x: tf.tanh(tf.math.erfc(tf.sin(x), name="culprit")) * 2)
    refused(r"disagrees with TensorFlow.*Erfc at '.*culprit'", function, tmp_path / "model.onnx", MATRIX)
    assert (tmp_path / "model.onnx").read_bytes() == b"old"


def test_a_handler_that_fails_names_its_operation(monkeypatch):
    monkeypatch.setitem(handlers.HANDLERS, "Erfc", lambda graph, node: 1 / 0)
    refused(r"Erfc at '.*culprit'", tf.function(lambda x: tf.math.erfc(x, name="culprit")), None, MATRIX)


def test_an_error_of_tracing_gives_its_cause_without_a_stack():
    refused("trace '<lambda>': ValueError: Dimensions must be equal", tf.function(lambda x: x + x[:2]), None, MATRIX)


def test_an_untranslatable_operation_names_its_layer():
    layer = keras.layers.Lambda(lambda x: tf.math.digamma(x), name="odd_layer")
    refused(r"Digamma \(at '.*/odd_layer(_1)?/", keras.Sequential([keras.Input((2,)), layer]))


def test_a_function_that_changes_a_variable_is_refused_before_it_runs():
    count = tf.Variable(0.0)
    refused("AssignAddVariableOp.*no state", tf.function(lambda x: x + count.assign_add(1)), None, MATRIX)
    assert count.numpy() == 0


def test_safe_mode_refuses_python_code_in_a_file(tmp_path):
    source = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * 2)])
    for name in ("lambda.keras", "lambda.h5"):
        source.save(tmp_path / name)
        refused("safe mode", tmp_path / name)


def test_a_file_with_an_unknown_layer_says_how_to_load_it(tmp_path):
    class Doubler(keras.Layer):
        def call(self, x):
            return x * 2

    keras.Sequential([keras.Input((2,)), Doubler()]).save(tmp_path / "custom.keras")
    refused("(?s)Doubler.*custom_objects", tmp_path / "custom.keras")


def test_a_file_of_weights_is_no_model(tmp_path):
    small_model().save_weights(tmp_path / "only.weights.h5")
    refused("only weights", tmp_path / "only.weights.h5")


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("a.keras", "not a Keras model"),
        ("a.h5", "not a Keras model"),
        ("a.tflite", "not a TensorFlow Lite"),
        ("a.pb", "not a frozen graph"),
        ("a.onnx", "ONNX already"),
        ("a.txt", "Give a .keras, "),
        ("saved_model.pb", "Cannot load the SavedModel"),
    ],
)
def test_a_file_that_is_no_model_is_refused(tmp_path, name, pattern):
    (tmp_path / name).write_text("hello")
    refused(pattern, tmp_path / name)


def test_an_archive_that_is_no_model_is_refused(tmp_path):
    zipfile.ZipFile(tmp_path / "empty.keras", "w").close()
    refused("Cannot load", tmp_path / "empty.keras")


def test_wrong_paths_are_refused(tmp_path):
    refused("does not exist", tmp_path / "missing.keras")
    refused("not a SavedModel", tmp_path)
    refused("is a folder", small_model(), tmp_path)
    refused("Create it first", small_model(), tmp_path / "missing" / "model.onnx")


def test_wrong_arguments_are_refused():
    refused("object of type int", 7)
    refused("input_signature=", tf.function(lambda x: x))
    refused("input_signature=", keras.Sequential([keras.layers.Dense(1)]))
    refused("must hold tf.TensorSpec", small_model(), None, [(None, 4)])
    refused("cannot trace", small_model(), None, MATRIX)
    refused("unknown rank", tf.function(lambda x: x), None, [tf.TensorSpec(None)])


def test_without_tensorflow_the_error_says_what_to_install():
    code = """
import sys
sys.modules["tensorflow"] = None
from onnxcl.converters import convert
from onnxcl.errors import ConversionError
from onnxcl.models import demo
try:
    convert(demo.MODEL_PATH)
except ConversionError as error:
    print(error)
"""
    assert "pip install tensorflow tf2onnx" in python(code).stdout

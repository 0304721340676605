"""The options of a conversion, on `convert` and on the commands that take a model."""

import json

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import typer
from typer.testing import CliRunner

import onnxcl
from onnxcl.cli import options
from onnxcl.cli.convert import convert
from onnxcl.cli.devices import devices
from onnxcl.cli.run import run
from onnxcl.converters.settings import parse_spec
from tests.converters.support import python, shapes, small_model
from tests.converters.test_formats import frozen_graph, two_signatures

LAYERS = """
import keras
from keras import Model

class Gain(keras.Layer):
    def call(self, x):
        return x * {}
"""


def command(*words):
    app = typer.Typer()
    for function in (convert, run):
        app.command()(options.converting(function))
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def result_of(folder, model, *words):
    np.save(folder / "x.npy", np.float32([[1, 2]]))
    command("run", model, "-i", folder / "x.npy", "-o", folder / "y.npy", *words)
    return np.load(folder / "y.npy").tolist()


def test_each_signature_has_its_own_export_in_the_cache(tmp_path):
    saved = two_signatures(tmp_path / "saved")
    results = [result_of(tmp_path, saved, "--signature", name) for name in ("scale", "shift", "scale")]
    assert results == [[[3, 8]], [[4, 6]], [[3, 8]]]


def test_a_changed_file_of_custom_objects_exports_again(tmp_path):
    names = {}
    exec(LAYERS.format(2), names)
    keras.Sequential([keras.Input((2,)), names["Gain"]()]).save(tmp_path / "m.keras")
    for gain in (2, 3):
        (tmp_path / "layers.py").write_text(LAYERS.format(gain))
        assert result_of(tmp_path, tmp_path / "m.keras", "--custom-objects", tmp_path / "layers.py") == [
            [gain, 2 * gain]
        ]


def test_an_unsafe_export_in_the_cache_does_not_serve_safe_mode(tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: -x)]).save(tmp_path / "m.keras")
    assert result_of(tmp_path, tmp_path / "m.keras", "--unsafe") == [[-1, -2]]
    with pytest.raises(onnxcl.ConversionError, match="--unsafe"):
        result_of(tmp_path, tmp_path / "m.keras")


def test_a_frozen_graph_takes_shapes_tensors_and_an_example(tmp_path):
    np.savez(tmp_path / "example.npz", Pixels=np.ones((7, 2)))
    words = ["--spec", "Pixels=?,2", "--to-tensor", "opposite", "--example", tmp_path / "example.npz", "--json"]
    printed = command("convert", frozen_graph(tmp_path / "m.pb", None), "-o", tmp_path / "m.onnx", *words)
    assert [port["name"] for port in json.loads(printed)["outputs"]] == ["opposite"]
    assert shapes(onnx.load(tmp_path / "m.onnx").graph.input) == {"Pixels": ["batch", 2]}


def test_an_option_of_conversion_is_refused_for_onnx(tmp_path):
    onnxcl.convert(tf.function(lambda x: -x), tmp_path / "m.onnx", [tf.TensorSpec((1, 2))])
    with pytest.raises(onnxcl.ConversionError, match="--signature"):
        result_of(tmp_path, tmp_path / "m.onnx", "--signature", "a")


def test_a_command_without_a_model_gets_no_options():
    assert options.converting(devices) is devices


def test_a_spec_is_a_name_a_type_and_sizes():
    assert parse_spec("ids=int32:?,128") == ((None, 128), "int32", "ids")
    assert parse_spec("a/b:1=3") == ((3,), "float32", "a/b:1")
    assert parse_spec("flag=bool:") == ((), "bool", "flag")
    for text in ("x", "=3", "x=3,", "x=-1", "x=text:3", "x=float:3", "x=object:1"):
        with pytest.raises(onnxcl.ConversionError, match="--spec takes"):
            parse_spec(text)


def test_running_an_onnx_file_never_imports_tensorflow(tmp_path):
    onnxcl.convert(small_model(), tmp_path / "m.onnx")
    code = """
import sys
from onnxcl.cli import main
try:
    main(["run", sys.argv[1], "--check"])
finally:
    print(sorted({"tensorflow", "keras", "tf2onnx", "h5py"} & set(sys.modules)))
"""
    assert python(code, tmp_path / "m.onnx").stdout.splitlines()[-1] == "[]"

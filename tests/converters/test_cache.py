import sys

import keras
import numpy as np
import onnx
import pytest

import onnxcl
from onnxcl.converters import needs_conversion
from onnxcl.converters.settings import Settings, exporting_with
from onnxcl.inference import exports
from onnxcl.inference.exports import cached_export
from tests.converters.support import assert_close, normal, python, run, small_model

OBJECTS = """
import os, pathlib, keras, own_numbers

class Gain(keras.layers.Layer):
    def call(self, x):
        x = -x if os.path.exists("negate") else x
        return x * own_numbers.GAIN * float(pathlib.Path("gain.txt").read_text()) * float(os.getenv("GAIN", 1))
"""


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def conversions(monkeypatch):
    """The sources that have been converted."""
    sources, convert = [], exports.convert_with
    monkeypatch.setattr(exports, "convert_with", lambda settings, path: sources.append(path) or convert(settings, path))
    return sources


@pytest.fixture
def saved(tmp_path):
    source = small_model()
    source.save(tmp_path / "model.keras")
    return source, tmp_path / "model.keras"


def assert_is_export_of(path, source):
    (result,) = run(onnx.load(path), features=normal(2, 4)).values()
    assert_close(result, source(normal(2, 4)))


def test_formats_are_told_by_suffix_or_folder(tmp_path):
    assert all(map(needs_conversion, ["a.keras", "a.KERAS", "a.H5", "a.hdf5", "a.pb", "a.tflite", tmp_path]))
    assert not any(map(needs_conversion, ["a.onnx", "a.onnxcl", "keras", tmp_path / "missing"]))


def test_the_first_export_is_silent_and_the_second_needs_no_tensorflow(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    code = """
import sys
from onnxcl.inference.exports import cached_export
cached_export(sys.argv[1])
print("tensorflow" in sys.modules, file=sys.stderr)
"""
    # An embedding refuses some of the inputs that the export is checked with.
    keras.Sequential([keras.Input((None,), dtype="int32"), keras.layers.Embedding(2, 2)]).save(tmp_path / "m.keras")
    results = [python(code, tmp_path / "m.keras") for _ in range(2)]
    assert [(result.stdout, result.stderr) for result in results] == [("", "True\n"), ("", "False\n")]


def test_a_changed_model_is_exported_again(saved, tmp_path):
    _, path = saved
    cached_export(path)
    other = small_model()
    other.save(path)
    assert_is_export_of(cached_export(path), other)


def test_a_saved_model_is_keyed_by_its_variables_and_not_by_its_other_files(tmp_path, conversions):
    source = small_model()
    source.export(tmp_path, verbose=False)
    first = cached_export(tmp_path)
    assert cached_export(tmp_path) == first and len(conversions) == 1
    source.set_weights([weight + 1 for weight in source.get_weights()])
    source.export(tmp_path, verbose=False)
    assert_is_export_of(cached_export(tmp_path), source)


def test_a_changed_converter_exports_again(saved, tmp_path, monkeypatch, conversions):
    _, path = saved
    cached_export(path)
    (tmp_path / "other.py").write_text("# another version")
    monkeypatch.setattr(exports.converters, "__file__", str(tmp_path / "other.py"))
    cached_export(path)
    assert len(conversions) == 2


def test_a_damaged_weight_in_the_cache_is_noticed(saved, tmp_path):
    source, path = saved
    entry = cached_export(path)
    kernel = source.get_weights()[0].tobytes()
    assert kernel in entry.read_bytes()
    entry.write_bytes(entry.read_bytes().replace(kernel, bytes(len(kernel))))
    assert_is_export_of(cached_export(path), source)


def test_an_unwritable_cache_still_gives_an_export(saved, monkeypatch):
    source, path = saved
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(path / "below a file"))
    assert_is_export_of(cached_export(path), source)


def test_whatever_custom_objects_read_is_part_of_the_export(tmp_path, monkeypatch, conversions):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in {"objects.py": OBJECTS, "own_numbers.py": "GAIN = 2", "gain.txt": "1"}.items():
        (tmp_path / name).write_text(text)
    exec(OBJECTS, names := {"__name__": "objects"})
    keras.Sequential([keras.Input((1,), name="x"), names["Gain"]()]).save("m.keras")

    def gain():
        with exporting_with(Settings(custom_objects="objects.py")):
            (result,) = run(onnx.load(cached_export("m.keras")), x=np.ones((1, 1), np.float32)).values()
        sys.modules.pop("own_numbers", None)
        return result.item()

    assert [gain(), gain(), len(conversions)] == [2, 2, 1]
    (tmp_path / "own_numbers.py").write_text("GAIN = 3")
    assert gain() == 3
    (tmp_path / "gain.txt").write_text("5")
    assert gain() == 15
    monkeypatch.setenv("GAIN", "7")
    assert gain() == 105
    (tmp_path / "other").mkdir()
    (tmp_path / "other/own_numbers.py").write_text("GAIN = 1")
    monkeypatch.syspath_prepend(tmp_path / "other")
    assert gain() == 35
    (tmp_path / "negate").touch()
    assert gain() == -35


def test_an_export_and_its_plans_go_when_the_saved_model_does(saved, tmp_path):
    _, path = saved
    onnxcl.InferenceSession(cached_export(path)).run(None, {"features": normal(2, 4)})
    path.unlink()
    onnxcl.InferenceSession(onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]> g(float x) => (x) {}'))
    assert not [file for kind in ("exports", "models", "plans", "weights") for file in tmp_path.glob(f"cache/{kind}/*")]

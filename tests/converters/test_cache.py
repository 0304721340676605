import keras
import onnx
import pytest

from onnxcl.converters import cache, cached_export, needs_conversion
from tests.converters.support import assert_close, normal, python, run, small_model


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
import pathlib, sys
from onnxcl.converters import cached_export
cached_export(sys.argv[1], pathlib.Path(sys.argv[2]))
print("tensorflow" in sys.modules, file=sys.stderr)
"""
    # An embedding refuses some of the inputs that the export is checked with.
    keras.Sequential([keras.Input((None,), dtype="int32"), keras.layers.Embedding(2, 2)]).save(tmp_path / "m.keras")
    results = [python(code, tmp_path / "m.keras", tmp_path / "cache") for _ in range(2)]
    assert [(result.stdout, result.stderr) for result in results] == [("", "True\n"), ("", "False\n")]


def test_a_changed_model_is_exported_again(saved, tmp_path):
    _, path = saved
    cached_export(path, tmp_path / "cache")
    other = small_model()
    other.save(path)
    assert_is_export_of(cached_export(path, tmp_path / "cache"), other)


def test_a_saved_model_is_keyed_by_its_variables_and_not_by_its_other_files(tmp_path):
    source = small_model()
    source.export(tmp_path, verbose=False)
    first = cached_export(tmp_path, tmp_path / "cache")
    assert cached_export(tmp_path, tmp_path / "cache") == first
    source.set_weights([weight + 1 for weight in source.get_weights()])
    source.export(tmp_path, verbose=False)
    assert_is_export_of(cached_export(tmp_path, tmp_path / "cache"), source)


def test_a_changed_converter_exports_again(saved, tmp_path, monkeypatch):
    _, path = saved
    first = cached_export(path, tmp_path / "cache")
    (tmp_path / "cache.py").write_text("# another version")
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "cache.py"))
    assert cached_export(path, tmp_path / "cache") != first


def test_a_damaged_weight_in_the_cache_is_noticed(saved, tmp_path):
    source, path = saved
    entry = cached_export(path, tmp_path / "cache")
    kernel = source.get_weights()[0].tobytes()
    assert kernel in entry.read_bytes()
    entry.write_bytes(entry.read_bytes().replace(kernel, bytes(len(kernel))))
    assert_is_export_of(cached_export(path, tmp_path / "cache"), source)


def test_an_unwritable_cache_still_gives_an_export(saved):
    source, path = saved
    assert_is_export_of(cached_export(path, path / "below a file"), source)

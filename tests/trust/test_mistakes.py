"""Slips that are easy to make end in an error of ours, and cost no file."""

import numpy as np
import onnx
import pytest

import onnxcl
from onnxcl.cli import main
from onnxcl.data.labels import stored_labels
from onnxcl.training.fit.display import describe
from tests.training.small_models import classifier, new_trainer, points


def test_a_path_that_is_too_long():
    trainer = new_trainer()
    for call in (onnxcl.Trainer, onnxcl.InferenceSession, trainer.save_checkpoint, trainer.load_checkpoint):
        with pytest.raises(onnxcl.Error):
            call("a" * 300)


def test_a_current_folder_that_is_gone(tmp_path, monkeypatch):
    (folder := tmp_path / "gone").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    with pytest.raises(onnxcl.ModelError, match="has been deleted"):
        onnxcl.InferenceSession("model.onnx")


def test_ragged_weights():
    with pytest.raises(onnxcl.InputError, match="must be an array of float32"):
        new_trainer().set_weights({"b1": [[1], [1, 2]]})


def test_output_names_in_an_array():
    assert len(onnxcl.InferenceSession(classifier()).run(np.array(["y", "y"]), {"x": points()[0]})) == 2


def test_what_a_model_says_of_itself_forges_no_line():
    assert stored_labels({"onnxcl.classes": "[" * 5000}, 3) is None
    assert describe({"a\r\nb": 1.0}) == "a\\r\\nb 1"
    (model := classifier()).graph.input[0].type.tensor_type.shape.dim[0].dim_param = "a\nb"
    with pytest.raises(onnxcl.InputError, match=r"wants \(a\\nb, 4\)"):
        onnxcl.InferenceSession(model).run(None, {"x": np.float32([1])})


def test_a_model_is_not_replaced_by_a_checkpoint_or_a_trace(tmp_path):
    onnx.save(classifier(), path := tmp_path / "model.onnx")
    with pytest.raises(onnxcl.InputError, match="would be overwritten"):
        new_trainer().save_checkpoint(path)
    with pytest.raises(SystemExit) as stop:
        main(["profile", str(path), "--trace", str(path)])
    assert stop.value.code == 2 and onnx.load(path) == classifier()


def test_a_trainer_whose_sizes_have_varied_names_those_of_the_bad_batch():
    trainer = new_trainer(shape=(None, None), hidden=2)
    for count in (2, 3, 4):
        trainer.predict(np.ones((count, 1, 1), np.float32))
    with pytest.raises(onnxcl.Error, match=r"\(5, 21\)"):
        trainer.predict(np.ones((5, 3, 7), np.float32))

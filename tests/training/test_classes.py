"""Every part of the data, and the names that are exported, agree on which output is which class."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxcl
from onnxcl.data.labels import name_outputs
from onnxcl.data.model_file import ModelFile
from onnxcl.training.datasets.loading import load_test_set
from tests.training.small_models import classifier

X = np.float32(np.arange(3)).reshape(3, 1, 1, 1)


def model(width, stored=None):
    proto = classifier((1, 1, 1), width)
    onnx.helper.set_model_props(proto, {"onnxcl.classes": json.dumps(stored)} if stored else {})
    return proto


def folders(root, names):
    """One image each, whose grey is its place among the names."""
    for n, name in enumerate(names):
        (root / name).mkdir(parents=True)
        Image.new("L", (1, 1), n).save(root / name / "0.png")
    return root


def load(path, width, stored=None, **options):
    trainer = onnxcl.Trainer(model(width, stored), loss="cross_entropy", optimizer=onnxcl.SGD())
    return onnxcl.load_dataset(path, trainer, preprocess="raw", **options)


def by_grey(x, y):
    return y[np.argsort(np.ravel(x))].tolist()


@pytest.mark.parametrize(
    ("names", "labels", "expected"),
    [
        (["red", "blue"], ["red", "blue"], [0, 1]),
        (["red", "Blue", "green"], ["GREEN", "Red", "blue"], [1, 2, 0]),
        (["sea_lion", "cafe\u0301"], ["Sea lion", "caf\u00e9"], [0, 1]),
        (["red", "blue"], ["red", "green", "blue"], [0, 2]),
        (["tshirt", "highheel"], ["T-shirt", "High heel"], [0, 1]),
        (["n01", "n02"], ["tench", "goldfish"], [0, 1]),
        (["cats", "dogs"], ["a cat", "a dog"], [0, 1]),
        (list(map(str, range(11))), list("abcdefghijk"), list(range(11))),
    ],
)
def test_labels_find_their_folders(tmp_path, names, labels, expected):
    (tmp_path / "labels.txt").write_text("\n".join(labels), encoding="utf-8")
    data = load(folders(tmp_path / "data", names), len(labels), classes=tmp_path / "labels.txt")
    assert (data.classes, by_grey(data.x, data.y)) == (labels, expected)


@pytest.mark.parametrize(
    ("names", "labels", "message"),
    [
        (["red", "blue"], ["red", "bleu"], "only in part: no single label is 'blue', and no class is 'bleu'"),
        (["red", "blue"], ["red", "red"], "only in part"),
        (["red", "blue", "green"], ["red", "blue"], "only in part"),
        (["cats", "dogs"], ["dog", "cat"], "only in part"),
        (["c1", "c2", "c10"], ["a", "b", "d"], "order is in doubt"),
        (["n1", "n2"], ["a", "b", "c"], "2 classes.*3 labels"),
    ],
)
def test_labels_that_leave_a_folder_in_doubt_are_refused(tmp_path, names, labels, message):
    with pytest.raises(onnxcl.InputError, match=message):
        load(folders(tmp_path, names), 3, classes=labels)


@pytest.mark.parametrize(
    ("names", "width", "classes", "expected"),
    [
        (["blue", "green", "red"], 3, ["red", "green", "blue"], [2, 1, 0]),
        (["Blue", "red"], 3, ["red", "green", "Blue"], [2, 0]),
        (["amber", "red"], 4, ["red", "green", "blue", "amber"], [3, 0]),
        (["amber", "blue", "red"], 3, ["red", "amber", "blue"], [1, 2, 0]),
        (["cat", "dog"], 3, ["cat", "dog"], [0, 1]),
    ],
)
def test_a_class_that_the_model_knows_keeps_its_output(tmp_path, names, width, classes, expected):
    data = load(folders(tmp_path, names), width, ["red", "green", "blue"])
    assert (data.classes, by_grey(data.x, data.y)) == (classes, expected)


@pytest.mark.parametrize(("labels", "expected"), [(["c", "b", "a"], [0, 1]), (["x", "y", "z"], [2, 1])])
def test_validation_folders_follow_the_labels_in_any_case(tmp_path, labels, expected):
    held = folders(tmp_path / "held", ["C", "b"])
    data = load(folders(tmp_path / "data", "abc"), 3, classes=labels, validation_data=held)
    assert by_grey(*data.validation) == expected


def test_validation_data_with_parts_gives_its_held_out_one(tmp_path):
    folders(tmp_path, ["train/a", "train/b", "val/b"])
    assert np.ravel(load(tmp_path, 2, validation_data=tmp_path).validation[0]).tolist() == [2]


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([0, 1, 2], [2, 0, 1]),
        (["a", "b", "c"], [2, 0, 1]),
        ([[0.0], [1], [2]], [[2], [0], [1]]),
        (np.eye(3), np.eye(3)[[2, 0, 1]].tolist()),
    ],
)
def test_an_archive_that_names_its_classes_is_matched_too(tmp_path, y, expected):
    np.savez(tmp_path / "a.npz", x=X, y=y, x_val=X, y_val=y, classes=list("abc"))
    data = load(tmp_path / "a.npz", 3, classes=list("bca"))
    assert data.y.tolist() == data.validation[1].tolist() == expected


def test_validation_data_with_names_of_its_own_is_numbered_as_the_training_data(tmp_path):
    np.savez(named := tmp_path / "named.npz", x=X, y=[0, 1, 2], classes=list("abc"))
    np.savez(other := tmp_path / "other.npz", x=X, y=[0, 1, 2], classes=list("cab"))
    np.savez(bare := tmp_path / "bare.npz", x=X, y=[0, 1, 2])
    assert load(named, 3, validation_data=other).validation[1].tolist() == [2, 0, 1]
    assert load(bare, 3, validation_data=other, classes=list("bac")).validation[1].tolist() == [2, 1, 0]
    with pytest.raises(onnxcl.InputError, match="--labels"):
        load(bare, 3, validation_data=other)
    with pytest.raises(onnxcl.InputError, match="order differently"):
        load(named, 3, validation_data=bare, classes=list("bac"))


@pytest.mark.parametrize(("stored", "expected"), [(None, [1, 2]), (["c", "a", "b"], [2, 0])])
def test_a_test_set_that_lacks_a_class_is_scored_by_the_models_numbers(tmp_path, stored, expected):
    folders(tmp_path, ["train/a", "train/b", "train/c", "test/b", "test/c"])
    data = load_test_set(tmp_path, model(3, stored), ModelFile(), "raw", None, None)
    assert by_grey(data.x, data.y) == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("Red Blue Green", "Blue Green Red"),
        ("bleu vert rouge", "bleu vert rouge"),
        ("blue vert rouge", "blue vert rouge"),
        ("red blue vert", None),
    ],
)
def test_labels_given_to_run_cannot_move_a_stored_class(tmp_path, labels, expected):
    (file := tmp_path / "labels.txt").write_text(labels.replace(" ", "\n"))
    metadata = {"onnxcl.classes": '["blue", "green", "red"]'}
    if expected is None:
        with pytest.raises(onnxcl.InputError, match="only in part"):
            name_outputs(file, metadata, 3)
    else:
        assert name_outputs(file, metadata, 3) == expected.split()


def test_a_short_name_within_another_class_s_label_is_no_renaming(tmp_path):
    with pytest.raises(onnxcl.InputError, match="only in part"):
        load(folders(tmp_path, ["NG", "OK"]), 2, classes=["0 OK", "1 NG"])

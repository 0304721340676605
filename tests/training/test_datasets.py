import gzip
import json
import os

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxcl
from onnxcl.data.inputs import read_inputs
from onnxcl.data.preprocessing_hints import PreprocessingHints
from onnxcl.engine.feeds import Port
from onnxcl.importer.model import Model
from onnxcl.training.datasets import pictures
from tests.training.small_models import classifier, new_trainer, points

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 5), np.uint8)
LABELS = np.uint8([0, 1, 2, 2, 1, 0])


def load(path, shape=(4, 5, 1), classes=3, preprocess="raw", **options):
    return onnxcl.load_dataset(path, new_trainer(shape=shape, classes=classes), preprocess=preprocess, **options)


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def photos(root, counts):
    rng = np.random.default_rng(0)
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for n in range(count):
            Image.fromarray(rng.integers(0, 256, (9 + n, 7, 3), np.uint8)).save(root / name / f"{n}.png")
    return root


def test_idx_files_are_read_by_their_content(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(PIXELS)))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(idx_bytes(LABELS))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx_bytes(PIXELS[:2]))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx_bytes(LABELS[:2]))
    data = load(tmp_path, (1, 4, 5), preprocess="unit")
    np.testing.assert_allclose(data.x, PIXELS[:, None] / 255, rtol=1e-6)
    assert (list(data.y), list(data.validation[1])) == (list(LABELS), [0, 1])
    flat = load(tmp_path / "t10k-images.idx3-ubyte", (20,), preprocess="tf")
    np.testing.assert_allclose(flat.x, PIXELS[:2].reshape(2, 20) / 127.5 - 1, atol=1e-6)
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx_bytes(LABELS[:2])[:-1])
    with pytest.raises(onnxcl.InputError, match=r"t10k-labels.*cut short"):
        load(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "X Y X_val Y_val",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
    ],
)
def test_the_usual_names_of_arrays_are_known(tmp_path, names):
    x, y = points(6)
    np.savez(tmp_path / "data.npz", **dict(zip(names.split(), (x, y, x[:2], y[:2]), strict=True)), classes=list("abc"))
    data = load(tmp_path / "data.npz", (4,), preprocess=None)
    np.testing.assert_equal((data.x, data.y, data.validation), (x, y, (x[:2], y[:2])))
    assert (data.classes, data.preprocess) == (["a", "b", "c"], None)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"a": PIXELS, "b": LABELS}, {}, "holds a, b. Name its arrays x and y"),
        ({"x": PIXELS, "y": LABELS[:5]}, {}, "5 and 6 rows"),
        ({"x": PIXELS, "y": LABELS + 1}, {}, "up to 3.*3 outputs"),
        ({"x": PIXELS / 255, "y": LABELS}, {"preprocess": "unit"}, "already scaled"),
        ({"x": PIXELS, "y": LABELS}, {"image_size": (8, 8)}, "fixes its images"),
        ({"x": PIXELS, "y": LABELS}, {"preprocess": None}, "Pass --preprocess"),
        ({"x": PIXELS * 1.0, "y": LABELS}, {"crop": True}, "needs images of bytes"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(tmp_path, arrays, options, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(onnxcl.InputError, match=message):
        load(tmp_path / "data.npz", **options)


@pytest.mark.parametrize("room", [0, 2**20])
def test_a_folder_reaches_the_model_as_it_does_in_inference(tmp_path, monkeypatch, room):
    monkeypatch.setattr(pictures, "_KEPT_BYTES", room)
    photos(tmp_path, {"train": 2, "car": 1, ".ipynb_checkpoints": 1, "ship/old": 1, "empty": 0})
    (tmp_path / "car/Thumbs.db").write_bytes(b"\0")
    (tmp_path / "train/00.jpg").write_bytes(b"<html>")
    data = load(tmp_path, (3, 6, 8), preprocess="torch")
    assert (data.classes, list(data.y)) == (["car", "ship", "train"], [0, 1, 2, 2])
    assert all(name in " ".join(data.notices) for name in ("Thumbs.db", "00.jpg", "empty"))
    files = [str(tmp_path / name) for name in ("car/0.png", "ship/old/0.png", "train/0.png", "train/1.png")]
    inference = read_inputs(Model(classifier((3, 6, 8))), files, {}, "torch")
    np.testing.assert_array_equal(data.x, np.concatenate([batch.feed["x"] for batch in inference.batches()]))


def trainer_of(path, shape, recorded=None):
    onnx.helper.set_model_props(model := classifier(shape), {"onnxcl.preprocess": recorded} if recorded else {})
    onnx.save(model, path)
    return onnxcl.Trainer(path, loss="cross_entropy", optimizer=onnxcl.SGD())


@pytest.mark.parametrize(
    ("shape", "options"),
    [((3, 6, 6), {"crop": True}), ((3, 6, 6), {"crop": 0.5}), ((3, None, None), {"image_size": (4, 5)})],
)
def test_the_export_remembers_the_crop_and_the_size(tmp_path, shape, options):
    trainer = trainer_of(tmp_path / "m.onnx", shape)
    data = onnxcl.load_dataset(photos(tmp_path, {"a": 1, "b": 1}), trainer, preprocess="tf", **options)
    inference = read_inputs(Model(trainer.export(preprocess=data.preprocess)), [str(tmp_path / "a/0.png")], {})
    np.testing.assert_array_equal(next(inference.batches()).feed["x"], np.asarray(data.x)[:1])


def test_a_configuration_beside_the_model_serves_training_and_goes_into_the_export(tmp_path):
    config = {"size": 6, "crop_size": 4, "image_mean": 0.25, "image_std": 2}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    trainer, photo = trainer_of(tmp_path / "m.onnx", (4, 4, 3)), photos(tmp_path, {"a": 1, "b": 1}) / "a/0.png"
    expected = (np.asarray(Image.open(photo).resize((6, 7), Image.Resampling.BILINEAR))[1:5, 1:5] / 255 - 0.25) / 2
    np.testing.assert_allclose(np.asarray(onnxcl.load_dataset(tmp_path, trainer).x)[0], expected, atol=1e-6)
    (batch,) = read_inputs(Model(trainer.export()), [str(photo)], {}).batches()
    np.testing.assert_allclose(batch.feed["x"][0], expected, atol=1e-6)


@pytest.mark.parametrize("x", [PIXELS, np.int64(PIXELS), np.float32(PIXELS), PIXELS / 255])
@pytest.mark.parametrize("shape", [(4, 5, 1), (20,)])
def test_arrays_get_the_recorded_preprocessing_unless_they_have_had_it(tmp_path, x, shape):
    np.savez(tmp_path / "data.npz", x=x.reshape(6, *shape), y=LABELS)
    data = onnxcl.load_dataset(tmp_path / "data.npz", trainer_of(tmp_path / "m.onnx", shape, "unit"))
    np.testing.assert_allclose(data.x, PIXELS.reshape(6, *shape) / 255, rtol=1e-6)


def test_arrays_on_another_scale_than_the_recorded_one_are_refused(tmp_path):
    np.savez(tmp_path / "data.npz", x=PIXELS / 255, y=LABELS)
    with pytest.raises(onnxcl.InputError, match=r"between 0 and 1.*raw"):
        onnxcl.load_dataset(tmp_path / "data.npz", trainer_of(tmp_path / "m.onnx", (4, 5, 1), "raw"))


@pytest.mark.parametrize(
    ("recorded", "asked", "kept"), [("raw", "raw", False), ("tf", None, False), ("unit", None, True)]
)
def test_a_model_that_learns_from_otherwise_scaled_arrays_forgets_its_preprocessing(tmp_path, recorded, asked, kept):
    np.savez(tmp_path / "data.npz", x=PIXELS / 255, y=LABELS)
    trainer = trainer_of(tmp_path / "m.onnx", (4, 5, 1), recorded)
    data = onnxcl.load_dataset(tmp_path / "data.npz", trainer, preprocess=asked)
    model = Model(trainer.export(preprocess=data.preprocess))
    assert (PreprocessingHints.of(model).stated(Port(model.inputs[0])) is not None) == kept


def test_rows_beside_images_are_not_scaled(tmp_path):
    text = "g(float[n,4,5] x, float[n,1] age) => (float[n,20] y) {f = Flatten(x) s = Mul(age, w) y = Add(f, s)}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([np.linspace(-1, 1, 20)]), "w"))
    np.savez(tmp_path / "data.npz", x=PIXELS, age=np.full((6, 1), 40.0), y=LABELS)
    trainer = onnxcl.Trainer(model, loss="cross_entropy", optimizer=onnxcl.SGD(), trainable="w")
    x, age = onnxcl.load_dataset(tmp_path / "data.npz", trainer, preprocess="unit").x
    assert (np.max(x), np.max(age)) == (pytest.approx(PIXELS.max() / 255), 40)


def test_a_split_takes_its_share_of_each_class(tmp_path):
    data = load(photos(tmp_path, {"a": 8, "b": 4}), classes=2, validation_split=0.25)
    assert (np.bincount(data.y).tolist(), np.bincount(data.validation[1]).tolist()) == ([6, 3], [2, 1])
    assert len(np.unique(np.concatenate([data.x, data.validation[0]]), axis=0)) == 12


def test_validation_folders_are_numbered_by_the_training_classes(tmp_path):
    photos(tmp_path, {"Train/a": 1, "Train/b": 1, "Train/c": 1, "val/c": 2})
    assert list(load(tmp_path).validation[1]) == [2, 2]
    with pytest.raises(onnxcl.InputError, match="3 classes, but the model has 2 outputs"):
        load(tmp_path, classes=2)
    with pytest.raises(onnxcl.InputError, match="class 'd'"):
        load(photos(tmp_path, {"val/d": 1}))


@pytest.mark.skipif(os.name != "posix", reason="it makes links and a pipe")
def test_links_are_followed_once_and_a_pipe_is_no_image(tmp_path):
    root, more = photos(tmp_path / "data", {"a": 2, "b": 3}), photos(tmp_path, {"more": 4}) / "more"
    for name, target in (("linked", more), ("itself", root / "a"), ("all", root)):
        (root / "a" / name).symlink_to(target)
    os.mkfifo(root / "b/pipe.png")
    data = load(root)
    assert np.bincount(data.y).tolist() == [6, 3] and any("pipe.png" in notice for notice in data.notices)


def test_a_part_without_classes_is_skipped(tmp_path):
    photos(tmp_path, {"train/a": 2, "train/b": 2, "val": 0, "test": 3})
    data = load(tmp_path)
    assert data.validation is None and sum("no folders of classes" in notice for notice in data.notices) == 2


def test_bytes_in_an_archive_read_as_they_do_elsewhere(tmp_path):
    """Names are UTF-8, and transparent pixels are white."""
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 4, 5, 4), np.uint8), y=np.array(["chèvre".encode(), b"cat"]))
    data = load(tmp_path / "a.npz")
    assert data.classes == ["cat", "chèvre"] and data.y.tolist() == [1, 0] and np.asarray(data.x).min() == 255

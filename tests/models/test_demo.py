import zipfile

import h5py

from onnxcl.converters import convert
from onnxcl.models import demo
from tests.converters.support import run


def test_the_images_are_the_first_of_the_test_set():
    images, labels = demo.load_images()
    assert images.shape == (len(labels), 28, 28, 1)
    assert (images.min(), images.max()) == (0, 255)
    assert [demo.CLASS_NAMES[label] for label in labels[:5]] == [
        "Ankle boot",
        "Pullover",
        "Trouser",
        "Trouser",
        "Shirt",
    ]


def test_the_converted_model_classifies_the_images_as_they_load():
    images, labels = demo.load_images()
    model = convert(demo.MODEL_PATH)
    assert (run(model, image=images)["probabilities"].argmax(axis=1) == labels).mean() >= 0.8
    assert {entry.key: entry.value for entry in model.metadata_props} == {"onnxcl.preprocess": "raw"}


def test_the_bundle_is_under_a_megabyte_and_has_no_optimizer():
    assert sum(file.stat().st_size for file in demo.MODEL_PATH.parent.iterdir()) < 1_000_000
    with zipfile.ZipFile(demo.MODEL_PATH) as archive, h5py.File(archive.open("model.weights.h5")) as weights:
        assert "optimizer" not in weights

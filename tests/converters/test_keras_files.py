"""Keras 3's .h5 files, and Keras files of any age that hold no whole model."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers, ops

from onnxcl import ConversionError, convert
from tests.converters.keras2_files import entry, functional, write_hdf5
from tests.converters.support import assert_close, normal, on_device, small_model


def arithmetic(x):
    y = layers.Dense(3)(x / 127.5 - 1)
    y = ops.concatenate([y[..., ::-1], 2 - x[:, :, :, :1], y * np.float32([1, 2, 3])], axis=-1)
    return layers.Add()([y, y + ops.mean(y, axis=(1, 2), keepdims=True)])[:, 0, None]


def namesakes(x):
    """Operations that are called what layers are."""
    y = ops.maximum(ops.softmax(ops.reshape(x, (-1, 4, 12)), axis=1), 0.25)
    left, right = ops.split(layers.Reshape((6, 8))(ops.multiply(y, y)), 2, axis=-1)
    return ops.average(ops.dot(ops.relu(left - right), ops.ones((4, 2))), axis=-1) + ops.sum(x)


def axes(x):
    return layers.Softmax(axis=[1, 2])(layers.UnitNormalization(axis=[1, 3])(layers.LayerNormalization([2, 3])(x)))


def nested(x):
    start = keras.Input((4, 3))
    inner = keras.Model(start, layers.Dense(3)(layers.Dense(3)(ops.tanh(start * 2))))
    inner.layers[-2].trainable = False  # which moves its weights behind the others
    return inner(inner(x[:, 0]) + 1) + keras.Sequential([inner, layers.Softmax([1, 2])])(x[:, 1])


def others(x):
    y = ops.image.resize(ops.pad(x, ((0, 0), (1, 1), (0, 2), (0, 0))), (3, 3))
    y = ops.where(y > 0, ops.clip(y, -1, 1), -(ops.abs(y) ** 2)) + ops.cast(ops.argmax(y, -1, keepdims=True), "float32")
    y = ops.einsum("bhwc,bhwd->bcd", y, keras.activations.relu(y, 0.1))
    return ops.stack([ops.transpose(y, (0, 2, 1)), ops.norm(y, axis=-1, keepdims=True) * y], 1)


def distributed(x):
    start = keras.Input((4, 3))
    return layers.TimeDistributed(keras.Model(start, layers.Dense(2)(start / 2)))(x)


FAMILIES = ["resnet50", "densenet", "mobilenet_v2"]  # one for each way to scale pixels
SLOW = [others, distributed, *(getattr(keras.applications, name).preprocess_input for name in FAMILIES)]


@pytest.mark.parametrize(
    "apply", [arithmetic, namesakes, axes, nested, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_an_h5_file_of_keras_3_gives_the_saved_model_s_result(tmp_path, apply):
    x = keras.Input((4, 4, 3))
    model = keras.Model(x, apply(x))
    model.save(tmp_path / "m.h5")
    assert_close(on_device(tmp_path / "m.h5")(normal(2, 4, 4, 3))[0], model(normal(2, 4, 4, 3)))


def dense(**settings):
    return functional([2], entry("Dense", "y", "x", **settings))


def cut_short(path):
    small_model().save(path)
    path.write_bytes(path.read_bytes()[:3000])


def archive(path, **members):
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(f"{name}.json", json.dumps(content))


def weights_elsewhere(path):
    write_hdf5(path, dense(units=2, use_bias=False), "2.4.0", y=[normal(2, 2)])
    normal(2, 2).tofile(other := path.with_name("other"))
    with h5py.File(path, "r+") as file:
        del file["model_weights/y/param_0"]
        file.create_dataset("model_weights/y/param_0", (2, 2), np.float32, external=[(other, 0, 16)])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (cut_short, "damaged, or was cut short"),
        (lambda path: write_hdf5(path, dense(output_dim=2), "1.2.2"), "from Keras 1.2.2"),
        (lambda path: write_hdf5(path, dense(units=2), "2.4.0"), "weights are damaged"),
        (lambda path: write_hdf5(path, dense(units=2), "2.4.0", y=[normal(3, 2), normal(2)]), "do not fit"),
        (lambda path: write_hdf5(path, dense(units=2, colour=1), "2.4.0"), "the setting 'colour'"),
        (lambda path: write_hdf5(path, dense(), "2.4.0"), "damaged or incomplete"),
        (
            lambda path: write_hdf5(path, {"class_name": "Functional", "config": {"layers": [{}]}}, "3.5.0"),
            "incomplete",
        ),
        (lambda path: write_hdf5(path, None, "2.4.0"), "damaged or incomplete"),
        (lambda path: archive(path, notes=1), "without a Keras model"),
        (lambda path: archive(path, config=dense(), metadata={"keras_version": "2.15.0"}), "damaged"),
        (weights_elsewhere, "kept elsewhere"),
    ],
)
def test_a_file_without_a_whole_model_is_told_why(tmp_path, write, cause):
    write(tmp_path / "m.h5")
    with pytest.raises(ConversionError, match=f"Cannot load .*{cause}") as raised:
        convert(tmp_path / "m.h5")
    assert len(str(raised.value)) < 250 + len(str(tmp_path))

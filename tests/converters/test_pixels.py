"""A Keras model that shows which pixels it wants gets those that Keras's own `preprocess_input` makes."""

import sys

import keras
import numpy as np
import pytest
from keras import layers

from onnxcl.converters.keras.pixels import wanted_pixels
from onnxcl.data.preprocessing import MODES

SHAPE = (96, 96, 3)
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 3)).astype(np.float32)
MORE = """VGG16 ResNet50 ResNet50V2 DenseNet121 Xception InceptionV3 InceptionResNetV2 NASNetMobile MobileNetV2
MobileNetV3Small EfficientNetB0 EfficientNetV2B0 EfficientNetV2S ConvNeXtTiny"""


def wrapped(*steps):
    x = image = keras.Input(SHAPE)
    for step in steps:
        x = step(x)
    return keras.Model(image, layers.Dense(2)(x), name="mine")


@pytest.mark.parametrize("name", ["MobileNet", *(pytest.param(x, marks=pytest.mark.slow) for x in MORE.split())])
def test_a_published_base_gets_the_pixels_of_its_preprocess_input(name):
    make = getattr(keras.applications, name)
    base = make(weights=None, include_top=False, input_shape=SHAPE)
    preprocess = sys.modules[make.__module__].preprocess_input
    for model in (base, wrapped(layers.RandomFlip(), base)):
        scaling, _ = MODES[wanted_pixels(model).mode]
        np.testing.assert_allclose(scaling(PIXELS), preprocess(PIXELS.copy()), atol=1e-4)
    assert wanted_pixels(wrapped(preprocess, base)).mode == "raw"


def test_a_base_says_nothing_behind_a_step_that_changes_the_pixels():
    base = keras.applications.MobileNet(weights=None, include_top=False, alpha=0.25)
    assert wanted_pixels(wrapped(layers.Rescaling(0.3), base)) is None
    assert wanted_pixels(wrapped(layers.Conv2D(3, 1), base)) is None


def test_the_statistics_of_bright_photos_from_minus_one_to_one_are_not_taken_for_unit():
    assert wanted_pixels(wrapped(layers.Normalization(mean=[0.33] * 3, variance=[0.42**2] * 3))) is None


def test_the_statistics_of_photos_less_imagenets_mean_are_not_taken_for_raw():
    assert wanted_pixels(wrapped(layers.Normalization(mean=[66, 53, 46], variance=[55**2] * 3))) is None


@pytest.mark.parametrize(
    ("steps", "mode"),
    [
        (lambda: [layers.Resizing(8, 8), keras.Sequential([layers.RandomFlip(), layers.Rescaling(1 / 255)])], "raw"),
        (lambda: [lambda x: x / 127.5 - 1], "raw"),
        (lambda: [layers.Normalization(mean=[125, 123, 114], variance=[63**2, 62**2, 67**2])], "raw"),
        (lambda: [layers.Normalization(mean=[0.49, 0.48, 0.45], variance=[0.06] * 3)], "unit"),
    ],
)
def test_scaling_layers_are_found_at_any_depth(steps, mode):
    assert wanted_pixels(wrapped(*steps())).mode == mode

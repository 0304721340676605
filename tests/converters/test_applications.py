"""The smallest member of every family in keras.applications runs wholly on the device, and agrees with Keras."""

import keras
import numpy as np
import pytest

import onnxcl
from onnxcl.models.keras_networks import randomize
from tests.converters.support import assert_close, normal

pytestmark = pytest.mark.slow

# Preprocessing that subtracts about 120 from every pixel would drown a standard-normal input.
UNSCALED = {"include_preprocessing": False}
FAMILIES = {
    "convnext": ("ConvNeXtTiny", 64, UNSCALED),
    "densenet": ("DenseNet121", 64, {}),
    "efficientnet": ("EfficientNetB0", 96, {}),
    "efficientnet_v2": ("EfficientNetV2B0", 96, {}),
    "inception_resnet_v2": ("InceptionResNetV2", 139, {}),
    "inception_v3": ("InceptionV3", 139, {}),
    "mobilenet": ("MobileNet", 96, {}),
    "mobilenet_v2": ("MobileNetV2", 96, {}),
    "mobilenet_v3": ("MobileNetV3Small", 96, {}),
    "nasnet": ("NASNetMobile", 96, {}),
    "resnet": ("ResNet50", 64, {}),
    "resnet_v2": ("ResNet50V2", 64, {}),
    "vgg16": ("VGG16", 32, {}),
    "vgg19": ("VGG19", 32, {}),
    "xception": ("Xception", 96, {}),
}


def test_no_family_is_left_out():
    modules = {name for name in dir(keras.applications) if name.islower() and not name.startswith("_")}
    assert modules - {"imagenet_utils", "resnet50"} == set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_application_agrees_with_keras(family):
    name, size, options = FAMILIES[family]
    build = getattr(keras.applications, name)
    source = randomize(build(weights=None, input_shape=(size, size, 3), classifier_activation=None, **options))
    images = normal(2, size, size, 3)
    expected = source(images).numpy()
    # Scores that hardly depend on the image would hide a fault in the early layers.
    assert np.abs(expected[0] - expected[1]).max() > 0.01 * np.abs(expected).max()
    with onnxcl.InferenceSession(onnxcl.convert(source), fallback="error") as session:
        (result,) = session.run(None, {session.get_inputs()[0].name: images})
    assert_close(result, expected)
    keras.backend.clear_session()

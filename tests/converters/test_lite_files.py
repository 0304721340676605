"""TensorFlow Lite files: how they are stored, quantised and damaged."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from onnxcl import ConversionError, convert
from tests.converters.support import normal, on_device


def lite_file(source, folder, kind):
    source.export(folder / "saved", verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved"))
    if kind != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if kind == "halves":
        converter.target_spec.supported_types = [tf.float16]
    if kind in ("activations", "int8", "uint8"):
        converter.representative_dataset = lambda: ([x[None]] for x in normal(16, *source.input_shape[1:]))
    if kind in ("int8", "uint8"):
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(kind)
    (folder / "m.tflite").write_bytes(converter.convert())
    return folder / "m.tflite"


def check_lite(source, folder, kind):
    path = lite_file(source, folder, kind)
    interpreter = tf.lite.Interpreter(str(path)).get_signature_runner()
    ((name, port),) = interpreter.get_input_details().items()
    x = normal(5, *source.input_shape[1:])
    if kind in ("int8", "uint8"):
        scale, zero = port["quantization"]
        x = np.clip(np.round(x / scale) + zero, np.iinfo(kind).min, np.iinfo(kind).max).astype(kind)
    device = on_device(path)
    ((output, expected),), (result,) = interpreter(**{name: x}).items(), device(x)
    assert [port.name for port in (*device.session.get_inputs(), *device.session.get_outputs())] == [name, output]
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    spread = np.ptp(expected.astype(float))
    assert np.abs(result.astype(float) - expected).max() <= (1e-4 if kind in ("float", "halves") else 5e-2) * spread
    assert spread > 0


@pytest.mark.parametrize(
    "kind",
    [
        "float",
        "int8",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ["halves", "weights", "activations", "uint8"]),
    ],
)
def test_a_tflite_file_gives_the_interpreter_s_result(tmp_path, kind):
    keras.utils.set_random_seed(0)
    stack = [layers.Conv2D(16, 3, 2, "same", activation="relu6"), layers.DepthwiseConv2D(3), layers.MaxPooling2D()]
    stack += [layers.Flatten(), layers.Dense(32, activation="gelu"), layers.Dense(5)]
    check_lite(keras.Sequential([keras.Input((12, 12, 8), name="image"), *stack]), tmp_path, kind)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("MobileNetV2", "int8"), ("MobileNetV3Small", "weights")])
def test_a_whole_network_converts_from_tflite(tmp_path, name, kind):
    from onnxcl.models.keras_networks import randomize

    build = getattr(keras.applications, name)
    check_lite(randomize(build(weights=None, input_shape=(96, 96, 3), classifier_activation=None)), tmp_path, kind)


def test_a_damaged_tflite_file_is_refused(tmp_path):
    (tmp_path / "m.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(range(200)))
    with pytest.raises(ConversionError, match="Cannot load"):
        convert(tmp_path / "m.tflite")

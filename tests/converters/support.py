"""What the converter's tests share. Inputs here differ from those that the converter checks itself with."""

import subprocess
import sys

import keras
import numpy as np
import onnxruntime

import onnxcl


def normal(*shape):
    return np.random.default_rng(99).standard_normal(shape, dtype=np.float32)


def run(model, **feed):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return dict(zip([value.name for value in model.graph.output], session.run(None, feed), strict=True))


def assert_close(actual, expected):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def shapes(values):
    return {value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim] for value in values}


def small_model():
    return keras.Sequential([keras.Input((4,), name="features"), keras.layers.Dense(3, name="scores")])


def python(code, *arguments):
    result = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def on_device(source, **options):
    """The export as a function of its inputs in order, which refuses the CPU fallback."""
    session = onnxcl.InferenceSession(onnxcl.convert(source, **options), fallback="error")

    def call(*inputs):
        return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})

    call.session = session
    return call

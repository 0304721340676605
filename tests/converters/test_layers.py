"""Layers that stock tf2onnx fails on, and the main kinds besides."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from onnxcl.converters import convert
from tests.converters.support import assert_close, normal, run

CASES = {
    "gelu": ((6,), lambda x: layers.Dense(4, activation="gelu")(x)),
    "grouped convolution": ((6, 6, 4), lambda x: layers.Conv2D(8, 3, groups=4)(x)),
    "normalization": ((4, 4, 3), lambda x: layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6])(x)),
    "large weight": ((2100,), lambda x: layers.Dense(2000)(x)),
    "large kernel": ((3, 3, 700), lambda x: layers.Conv2D(700, 3)(x)),
    "conv1d": ((12, 3), lambda x: layers.Conv1D(4, 3, padding="causal", dilation_rate=2)(x)),
    "conv3d": ((5, 5, 5, 2), lambda x: layers.MaxPooling3D()(layers.Conv3D(3, 2)(x))),
    "transposed convolution": ((4, 5, 2), lambda x: layers.Conv2DTranspose(3, 3, 2, "same")(x)),
    "attention": ((5, 8), lambda x: layers.LayerNormalization()(layers.MultiHeadAttention(2, 4)(x, x))),
    "causal attention": ((5, 8), lambda x: layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)),
    "lstm": ((5, 3), lambda x: layers.LSTM(4)(x)),
    "wide gru": ((5, 3), lambda x: layers.GRU(96, return_sequences=True)(x)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_gives_keras_s_result_at_a_new_batch_size(name):
    shape, apply = CASES[name]
    x = keras.Input(shape, name="x")
    source = keras.Model(x, apply(x))
    model = convert(source)
    assert [value.name for value in model.graph.input] == ["x"]
    (result,) = run(model, x=normal(5, *shape)).values()
    assert_close(result, source(normal(5, *shape)))


def test_a_masked_lstm_skips_the_padding():
    source = keras.Sequential(
        [keras.Input((None,), dtype="int32", name="x"), layers.Embedding(7, 4, mask_zero=True), layers.LSTM(3)]
    )
    (result,) = run(convert(source), x=np.int32([[3, 6, 0, 0]])).values()
    assert_close(result, source(np.int32([[3, 6]])))


def test_erfc_matches_the_standard_library():
    model = convert(tf.function(lambda x: tf.math.erfc(x)), input_signature=[tf.TensorSpec((None,))])
    assert_close(run(model, x=np.float32([-2, 0, 0.5]))["output"], [math.erfc(x) for x in (-2, 0, 0.5)])

"""Every built-in Keras layer that takes and gives numbers runs wholly on the device, and agrees with Keras."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from tests.converters.support import on_device
from tests.support import assert_close

LINE, IMAGE, VOLUME = (7, 4), (6, 7, 3), (4, 5, 6, 2)
BY_RANK = {1: LINE, 2: IMAGE, 3: VOLUME}
FIRST = {"data_format": "channels_first"}


def case(kind, shape, *arguments, inputs=1, **options):
    """`shape` is that of each input, or for integers their shape and their bound."""
    label = "-".join([kind, *map(str, arguments), *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(kind, shape, inputs, arguments, options, id=label.replace(" ", ""))


def spatial(n):
    shape = BY_RANK[n]
    yield case(f"Conv{n}D", shape, 4, 3, 2, "same")
    yield case(f"Conv{n}D", shape, 4, 2, dilation_rate=2, padding="same")
    yield case(f"Conv{n}D", shape, 4, 2, **FIRST)
    yield case(f"Conv{n}DTranspose", shape, 2, 3, 2, "same")
    yield case(f"Conv{n}DTranspose", shape, 2, 3, 2, output_padding=1)
    yield case(f"Conv{n}DTranspose", shape, 2, 2, 3)
    yield case(f"Conv{n}DTranspose", shape, 2, 2, dilation_rate=2)
    yield case(f"ConvLSTM{n}D", (3, *shape), 2, 2, padding="same")
    yield case(f"Cropping{n}D", shape, 1)
    yield case(f"ZeroPadding{n}D", shape, 2)
    yield case(f"UpSampling{n}D", shape, 2)
    yield case(f"SpatialDropout{n}D", shape, 0.5)
    for kind in ("Max", "Average"):
        yield case(f"{kind}Pooling{n}D", shape, 3, 2, "same")
        yield case(f"{kind}Pooling{n}D", shape, 2, **FIRST)
        yield case(f"Global{kind}Pooling{n}D", shape)
        yield case(f"Adaptive{kind}Pooling{n}D", shape, 3)
    if n < 3:
        yield case(f"DepthwiseConv{n}D", shape, 3, 2, "same", 2)
        yield case(f"DepthwiseConv{n}D", shape, 2, dilation_rate=2)
        yield case(f"SeparableConv{n}D", shape, 4, 3, depth_multiplier=2)


ACTIVATIONS = [name for name in dir(keras.activations) if not re.search("^_|^get$|serialize|threshold", name)]
INTERPOLATIONS = ["nearest", "bilinear", "bicubic", "lanczos3", "lanczos5"]
AUGMENTATIONS = """AugMix CutMix MixUp RandAugment RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur
RandomGrayscale RandomInvert RandomPerspective RandomShear RandomColorJitter"""
WITH_FACTOR = "Brightness ColorDegeneration Contrast Hue Rotation Saturation Sharpness Zoom"
MERGING = ["Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"]
PLAIN = ["ELU", "LeakyReLU", "PReLU", "Flatten", "Identity", "Masking", "ActivityRegularization"]
CASES = [
    *(x for n in BY_RANK for x in spatial(n)),
    *(case("Activation", LINE, name) for name in ACTIVATIONS),
    *(case(kind, LINE, inputs=2) for kind in MERGING),
    *(case(kind, LINE) for kind in PLAIN),
    *(case(f"{kind}Normalization", LINE) for kind in ("Batch", "Layer", "RMS", "Unit")),
    *(case(kind, LINE, 0.5) for kind in ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise")),
    *(case(kind, IMAGE) for kind in AUGMENTATIONS.split()),
    *(case(f"Random{kind}", IMAGE, 0.2) for kind in WITH_FACTOR.split()),
    *(case("Resizing", IMAGE, 4, 9, method) for method in INTERPOLATIONS),
    *(case("Resizing", IMAGE, 4, 3, method, antialias=True) for method in INTERPOLATIONS),
    *(case("UpSampling2D", IMAGE, 3, interpolation=method) for method in INTERPOLATIONS[1:]),
    case("Resizing", IMAGE, 4, 9, crop_to_aspect_ratio=True),
    case("Resizing", IMAGE, 4, 9, pad_to_aspect_ratio=True),
    *(
        case(kind, LINE, 3, **options)
        for kind in ("SimpleRNN", "GRU", "LSTM")
        for options in ({}, {"go_backwards": True, "return_sequences": True, "return_state": True}, {"unroll": True})
    ),
    case("GRU", LINE, 3, reset_after=False),
    case("Attention", LINE, inputs=2, use_scale=True),
    case("Attention", LINE, inputs=2, score_mode="concat"),
    case("AdditiveAttention", LINE, inputs=2),
    case("MultiHeadAttention", LINE, 2, 3, inputs=2),
    case("MultiHeadAttention", IMAGE, 2, 3, inputs=2, attention_axes=(1, 2)),
    case("GroupQueryAttention", LINE, 3, 4, 2, inputs=2),
    case("Dot", LINE, 2, inputs=2, normalize=True),
    case("Dense", LINE, 3),
    case("TernaryDense", LINE, 3),
    case("EinsumDense", LINE, "abc,cde->abde", (7, 2, 3), bias_axes="de"),
    case("GroupNormalization", LINE, 2),
    case("LayerNormalization", IMAGE, [1, 2]),
    case("Normalization", IMAGE, mean=1.5, variance=3),
    case("ReLU", LINE, 0.9, 0.1, 0.2),
    case("Softmax", IMAGE, (1, 2)),
    case("Permute", IMAGE, (3, 1, 2)),
    case("Reshape", IMAGE, (-1, 9)),
    case("RepeatVector", (4,), 3),
    case("Rescaling", IMAGE, 0.5, 1),
    case("CenterCrop", IMAGE, 3, 4),
    case("CenterCrop", IMAGE, 8, 9),
    case("RandomCrop", IMAGE, 3, 4),
    case("RandomTranslation", IMAGE, 0.2, 0.2),
    case("RandomPosterization", IMAGE, 4),
    case("AutoContrast", IMAGE),
    case("Solarization", IMAGE),
    case("ContrastLimitedAdaptiveHistogramEqualization", (8, 8, 1), (-4, 4), tile_grid_size=(2, 2)),
    case("Discretization", LINE, [-1.0, 0.0, 0.5]),
    case("Discretization", (1,), [-1.0, 0.0, 0.5], output_mode="one_hot"),
    case("MelSpectrogram", (256,), 64, 32, num_mel_bins=8),
    *(case("STFTSpectrogram", (128, 1), mode, 32, 16, window=None) for mode in ("log", "magnitude", "angle", "stft")),
    case("Embedding", ((5,), 6), 6, 3),
    case("ReversibleEmbedding", ((5,), 6), 6, 3),
    *(case("CategoryEncoding", ((5,), 6), 6, mode) for mode in ("one_hot", "multi_hot", "count")),
]


def check(source, feed, *, compiled=False):
    rng = np.random.default_rng(1)
    for weight in source.trainable_weights:
        weight.assign(weight + 0.2 * rng.standard_normal(weight.shape))
    oracle = tf.function(source, jit_compile=True) if compiled else source
    expected = oracle(feed if len(feed) > 1 else feed[0], training=False)
    assert_close(on_device(source)(*feed), [np.asarray(x) for x in keras.tree.flatten(expected)], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "shape", "count", "arguments", "options"), CASES)
def test_a_layer_agrees_with_keras(kind, shape, count, arguments, options):
    rng = np.random.default_rng(0)
    if isinstance(shape[0], tuple):
        feed = [rng.integers(0, shape[1], (2, *shape[0]), np.int32)]
    else:
        feed = [rng.standard_normal((2, *shape), np.float32) for _ in range(count)]
    inputs, layer = (
        [keras.Input(x.shape[1:], dtype=x.dtype.name) for x in feed],
        getattr(L, kind)(*arguments, **options),
    )
    is_spread = count == 1 or kind in ("MultiHeadAttention", "GroupQueryAttention")
    source = keras.Model(inputs if count > 1 else inputs[0], layer(*inputs) if is_spread else layer(inputs))
    check(source, feed, compiled="Transpose" in kind and "dilation_rate" in options)  # which has no CPU kernel


MASKED = {
    "lstm": lambda x: L.LSTM(3, return_state=True)(x),
    "bidirectional gru": lambda x: L.Bidirectional(L.GRU(3, return_sequences=True))(x),
    "attention": lambda x: L.GlobalAveragePooling1D()(L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)),
}
MORE_MASKED = {
    "stacked cells": lambda x: L.RNN([L.SimpleRNNCell(3), L.LSTMCell(2), L.GRUCell(2)], go_backwards=True)(x),
    "bidirectional lstm": lambda x: L.Bidirectional(L.LSTM(3), merge_mode="sum")(x),
    "two layers": lambda x: L.SimpleRNN(2)(L.LSTM(3, return_sequences=True)(x)),
    "time distributed": lambda x: L.GRU(2)(L.TimeDistributed(L.Dense(3))(x)),
    "nested in time": lambda x: L.TimeDistributed(L.LSTM(2))(L.Reshape((-1, 2, 2))(x)),
    "dot-product attention": lambda x: L.Attention()([x, x]),
    "spectral norm": lambda x: L.SpectralNormalization(L.Dense(3))(x),
}


@pytest.mark.parametrize("name", [*MASKED, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_MASKED)])
def test_padding_is_masked_in_sequences_of_any_length(name):
    tokens = keras.Input((None,), dtype="int32")
    source = keras.Model(tokens, (MASKED | MORE_MASKED)[name](L.Embedding(7, 4, mask_zero=True)(tokens)))
    check(source, [np.int32([[3, 6, 1, 0, 0], [0, 0, 2, 5, 4], [1, 0, 2, 0, 3], [1, 2, 3, 4, 5]])])


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(lambda: L.Conv2DTranspose(2, 3, 2, "same"), IMAGE), (lambda: L.Conv3D(2, 3, 2, "same"), VOLUME)],
)
def test_transposed_and_3d_convolutions_take_any_size(layer, shape):
    x = keras.Input((*[None] * (len(shape) - 1), shape[-1]))
    check(keras.Model(x, layer()(x)), [np.random.default_rng(0).standard_normal((2, *shape), np.float32)])

"""The parts of Keras's augmentation that would trace to thousands of operations, or to sizes that depend on data."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from keras.src import backend
from keras.src.random.seed_generator import draw_seed

_IMAGES = getattr(backend, "ops", backend).image  # older Keras has no `ops` there
_WIDEST_BLUR = 4096  # pixels to either side


@contextlib.contextmanager
def plain_augmentation() -> Iterator[None]:
    with (
        mock.patch.object(keras.layers.Equalization, "_custom_histogram_fixed_width", _histogram),
        mock.patch.object(_IMAGES, "elastic_transform", _elastic_transform),
    ):
        yield


def _histogram(layer: Any, values: Any, value_range: Sequence[float], nbins: int) -> Any:
    """Keras counts each bin by itself."""
    low, high = value_range
    bins = tf.cast((tf.cast(tf.reshape(values, [-1]), tf.float32) - low) * (nbins - 1) / (high - low), tf.int32)
    return tf.math.bincount(tf.clip_by_value(bins, 0, nbins - 1), minlength=nbins, maxlength=nbins)


def _elastic_transform(
    images: Any,
    alpha: Any = 20.0,
    sigma: Any = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: float = 0.0,
    seed: Any = None,
    data_format: str | None = None,
) -> Any:
    """Keras warps each channel of each image by itself, and in a batch of open size only those of the first."""
    images = keras.ops.convert_to_tensor(images)
    is_last = (data_format or keras.config.image_data_format()) == "channels_last"
    sizes, channels = list(keras.ops.shape(images)), -1 if is_last else -3
    rows = -3 if is_last else -2
    alpha, sigma = tf.cast(alpha, images.dtype), tf.cast(sigma, images.dtype)
    noise = tf.random.stateless_normal([*sizes[:-3], *sizes[rows:][:2]], draw_seed(seed), dtype=images.dtype) * sigma
    shift = tf.expand_dims(alpha * (_blur(sizes[rows], sigma) @ noise @ _blur(sizes[rows + 1], sigma)), channels)
    places = []
    for axis in range(-len(sizes), 0):
        place = tf.reshape(tf.range(sizes[axis], dtype=tf.float32), [-1, *[1] * (-1 - axis)])
        moved = place + tf.cast(shift, tf.float32) if axis in (rows, rows + 1) else place
        places.append(tf.broadcast_to(moved, tf.shape(images)))
    order = ("nearest", "bilinear").index(interpolation)
    return tf.cast(_IMAGES.map_coordinates(images, places, order, fill_mode, fill_value), images.dtype)


def _blur(size: Any, sigma: Any) -> Any:
    """A Gaussian blur as a banded matrix, whose shape does not depend on `sigma` as a kernel's would."""

    def weights(distances: Any) -> Any:
        distances = tf.cast(distances, sigma.dtype)
        return tf.where(tf.abs(distances) <= 3 * tf.floor(sigma), tf.exp(-0.5 * tf.square(distances / sigma)), 0)

    total = tf.reduce_sum(weights(tf.range(-_WIDEST_BLUR, _WIDEST_BLUR + 1)))
    return weights(tf.range(size)[:, None] - tf.range(size)) / total

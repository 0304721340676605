"""MediaPipe's custom operators in NumPy. The interpreter lacks them, so these stand in when an export is checked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tf2onnx.flexbuffers import read_flexbuffer

Array = NDArray[Any]

_SAME = 1
_LIMITS = {1: (0.0, np.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}  # by the number of a fused activation


class Window(NamedTuple):
    """Options that are stored as a C struct of TFLite's. The arrays hold a height and a width."""

    is_same: bool
    stride: Array
    size: Array
    limits: tuple[float, float] | None = None

    @classmethod
    def read(cls, options: bytes, kernel_size: Array | None = None) -> "Window":
        fields = np.frombuffer(options, "<i4", len(options) // 4).astype(np.int64)
        if len(fields) < (6 if kernel_size is None else 3):
            raise ValueError("its options are not those of MediaPipe's operator")
        if kernel_size is not None:
            return cls(fields[0] == _SAME, fields[[2, 1]], kernel_size)
        return cls(fields[0] == _SAME, fields[[2, 1]], fields[[4, 3]], _LIMITS.get(fields[5]))

    def tap(self, place: tuple[int, ...], count: Array) -> tuple[slice, ...]:
        """Where in a batch of images each of `count` windows has this place."""
        return (slice(None), *map(slice, place, place + count * self.stride, self.stride))


def _transposed_convolution(options: bytes, x: Array, kernel: Array, bias: Array) -> list[Array]:
    window, count = Window.read(options, np.array(kernel.shape[1:3])), np.array(x.shape[1:3])
    whole = (count - 1) * window.stride + window.size
    height, width = size = count * window.stride if window.is_same else whole
    y = np.zeros((len(x), *np.maximum(whole, size), len(kernel)), x.dtype)
    for row, column in np.ndindex(*window.size):
        y[window.tap((row, column), count)] += x @ kernel[:, row, column].T
    top, left = (whole - size).clip(0) // 2
    return [y[:, top : top + height, left : left + width] + bias]


def _max_pooling_with_argmax(options: bytes, x: Array) -> list[Array]:
    window, sizes = Window.read(options), np.array(x.shape[1:3])
    count = -(-(sizes if window.is_same else sizes - window.size + 1) // window.stride)
    padding = ((count - 1) * window.stride + window.size - sizes).clip(0)
    padded = np.pad(x, [(0, 0), *((each // 2, each - each // 2) for each in padding), (0, 0)], constant_values=-np.inf)
    taps = np.stack([padded[window.tap(place, count)] for place in np.ndindex(*window.size)])
    return [taps.max(0).clip(*window.limits or (-np.inf, np.inf)), (taps.argmax(0) + 0.1).astype(x.dtype)]


def _max_unpooling(options: bytes, x: Array, places: Array) -> list[Array]:
    window, count = Window.read(options), np.array(x.shape[1:3])
    y = np.zeros((len(x), *count * window.size, x.shape[3]), x.dtype)
    for number, place in enumerate(np.ndindex(*window.size)):
        y[window.tap(place, count)] = np.where(np.floor(places) == number, x, 0)
    return [y]


def _resampler(_: bytes, image: Array, warp: Array) -> list[Array]:
    batch = np.arange(len(image))[:, None, None]
    result = np.zeros((*warp.shape[:3], image.shape[3]))
    for step in np.ndindex(2, 2):
        corner = np.floor(warp) + step
        is_inside = ((corner >= 0) & (corner < image.shape[2:0:-1])).all(-1, keepdims=True)
        column, row = np.moveaxis(np.where(is_inside, corner, 0).astype(int), -1, 0)
        weight = (1 - np.abs(warp - corner)).prod(-1, keepdims=True)
        result += np.where(is_inside, weight * image[batch, row, column], 0)
    return [result.astype(image.dtype)]


def _transform_tensor(options: bytes, image: Array, matrix: Array) -> list[Array]:
    named = read_flexbuffer(options)
    centres = np.stack(np.meshgrid(range(named["output_width"]), range(named["output_height"])), -1) + 0.5
    warp = _transform_landmarks(b"", centres[None].astype(image.dtype), matrix)[0] - 0.5
    is_inside = ((warp >= 0) & (warp + 1 <= image.shape[2:0:-1])).all(-1, keepdims=True)
    return [np.where(is_inside, _resampler(b"", image, warp)[0], 0)]


def _transform_landmarks(_: bytes, landmarks: Array, matrix: Array) -> list[Array]:
    rows = matrix.reshape(-1, 4)[:2]
    return [np.concatenate([landmarks[..., :2] @ rows[:, :2].T + rows[:, 3], landmarks[..., 2:]], -1)]


def _landmarks_to_matrix(options: bytes, landmarks: Array) -> list[Array]:
    named = {"scale_x": 1, "scale_y": 1, "target_rotation_radians": 0} | read_flexbuffer(options)
    x, y, _ = landmarks.reshape(-1, 3).T.astype(float)
    points = x + 1j * y
    angle = np.angle(points[named["right_rotation_idx"]] - points[named["left_rotation_idx"]])
    turn = np.exp(1j * (angle - named["target_rotation_radians"]))
    upright = points[named["subset_idxs"]] / turn
    across, down = (np.ptp(upright.real) * named["scale_x"], 1j * np.ptp(upright.imag) * named["scale_y"])
    centre = complex(upright.real.min() + upright.real.max(), upright.imag.min() + upright.imag.max()) / 2
    corner = centre - (across + down) / 2
    columns = turn * np.array([across / named["output_width"], down / named["output_height"], 0, corner])
    return [np.array([[columns.real, columns.imag, [0, 0, 1, 0], [0, 0, 0, 1]]], landmarks.dtype)]


# Each takes the bytes of its options, and its operands.
KERNELS: dict[str, Callable[..., list[Array]]] = {
    "Convolution2DTransposeBias": _transposed_convolution,
    "Landmarks2TransformMatrix": _landmarks_to_matrix,
    "MaxPoolingWithArgmax2D": _max_pooling_with_argmax,
    "MaxUnpooling2D": _max_unpooling,
    "Resampler": _resampler,
    "TransformLandmarks": _transform_landmarks,
    "TransformTensorBilinear": _transform_tensor,
}

"""Pools. ONNX's own serve the everyday forms; the others are reductions over windows."""

from collections.abc import Sequence

import numpy as np

from onnxcl.converters.handlers.sliding import Geometry, Slide, Windows, refuse_ambiguous, suits_auto_pad
from onnxcl.converters.handlers.values import Value, translates


@translates("MaxPool", "MaxPool3D")
def max_pool(x: Value, *, ksize: Sequence[int], geometry: Geometry) -> Value | None:
    slides = _slides(x, ksize, geometry)
    return None if _suits_tf2onnx(x, slides, geometry) else _greatest(x, slides)


@translates("MaxPoolV2")
def max_pool_v2(x: Value, ksize: Value, strides: Value, *, padding: str, data_format: str = "NHWC") -> Value | None:
    if (sizes := ksize.known) is not None and (steps := strides.known) is not None:
        return max_pool(x, ksize=sizes.tolist(), geometry=Geometry(steps.tolist(), padding, data_format=data_format))
    ksize, strides = ksize.cast(np.int64), strides.cast(np.int64)
    return _greatest(x, [Slide(n, ksize.entry(n), strides.entry(n), padding=padding) for n in (1, 2, 3)])


@translates("MaxPoolWithArgmax")
def max_pool_with_argmax(
    x: Value, *, ksize: Sequence[int], geometry: Geometry, include_batch_in_index: int = 0
) -> list[Value] | None:
    """The first of equal values wins."""
    slides = _slides(x, ksize, geometry)
    if _suits_tf2onnx(x, slides, geometry):
        return None
    windows, counted = Windows(x, 4, slides), x.sizes(0 if include_batch_in_index else 1, 4)
    shape: list[int | Value] = [counted] if include_batch_in_index else [1, counted]
    places = counted.product().count_up().reshape(*shape)
    values = windows.of(x)
    best = values.apply("ReduceMax", windows.taps)
    candidates = (values < best).where(counted.product(), windows.of(places))
    return [best.apply("Squeeze", windows.taps), candidates.apply("ReduceMin", windows.taps, keepdims=0)]


@translates("AvgPool", "AvgPool3D")
def average_pool(x: Value, *, ksize: Sequence[int], geometry: Geometry) -> Value | None:
    slides = _slides(x, ksize, geometry)
    if _suits_tf2onnx(x, slides, geometry):
        return None
    windows = Windows(x, len(ksize), slides)
    values = windows.of(x if x.dtype == np.float64 else x.cast(np.float32))
    if geometry.padding == "VALID":
        return values.apply("ReduceMean", windows.taps, keepdims=0).cast(x.dtype)
    total = windows.masked(values, 0).apply("ReduceSum", windows.taps, keepdims=0)
    return (total / windows.inside.cast(total.dtype).apply("ReduceSum", windows.taps, keepdims=0)).cast(x.dtype)


@translates("Dilation2D")
def dilation(x: Value, kernel: Value, *, strides: Sequence[int], rates: Sequence[int], padding: str) -> Value:
    """Morphological dilation: the greatest sum of a pixel and the kernel."""
    slides = [Slide(axis, kernel.size(axis - 1), strides[axis], rates[axis], padding) for axis in (1, 2)]
    windows = Windows(x, 4, slides)
    sums = windows.of(x) + kernel.unsqueeze(1)
    lowest = np.iinfo(x.dtype).min if x.is_integer else -np.inf
    return windows.masked(sums, lowest).apply("ReduceMax", windows.taps, keepdims=0)


def _slides(x: Value, ksize: Sequence[int], geometry: Geometry) -> list[Slide]:
    """One for every axis but the batch, since TensorFlow also pools over channels."""
    slides = [geometry.slide(axis, ksize[axis]) for axis in range(1, geometry.rank)]
    refuse_ambiguous(x, geometry.rank, slides)
    return slides


def _suits_tf2onnx(x: Value, slides: Sequence[Slide], geometry: Geometry) -> bool:
    """It pools over space only, and takes other types through float32."""
    spatial = [slide for slide in slides if slide.axis != geometry.channel_axis]
    if any(slide.size != 1 or slide.stride != 1 for slide in slides if slide not in spatial):
        return False
    return x.dtype in (np.float16, np.float32, np.float64) and suits_auto_pad(x, spatial, widest_gap=0)


def _greatest(x: Value, slides: Sequence[Slide]) -> Value:
    """The padding needs no mask, since the nearest element is in the same window."""
    windows = Windows(x, len(slides) + 1, slides)
    return windows.of(x).apply("ReduceMax", windows.taps, keepdims=0)

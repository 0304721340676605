"""Pools. ONNX's own serve the everyday forms; the others are reductions over windows."""

from collections.abc import Sequence

import numpy as np

from onnxcl.converters.handlers.sliding import (
    Slide,
    Windows,
    lowest,
    paddings,
    refuse_ambiguous,
    spatial_axes,
    suits_auto_pad,
)
from onnxcl.converters.handlers.values import Value, translates


@translates("MaxPool", "MaxPool3D")
def max_pool(
    x: Value,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Value | None:
    margins = paddings(padding, explicit_paddings, len(ksize))
    slides = _slides(ksize, strides, margins)
    refuse_ambiguous(x, len(ksize), slides)
    return None if _suits_tf2onnx(x, slides, data_format) else _greatest(x, slides)


@translates("MaxPoolV2")
def max_pool_v2(x: Value, ksize: Value, strides: Value, *, padding: str, data_format: str = "NHWC") -> Value | None:
    if (sizes := ksize.known) is not None and (steps := strides.known) is not None:
        return max_pool(x, ksize=sizes.tolist(), strides=steps.tolist(), padding=padding, data_format=data_format)
    window, step = ([vector.cast(np.int64).part(axis, axis + 1) for axis in range(4)] for vector in (ksize, strides))
    return _greatest(x, _slides(window, step, [padding] * 4))


@translates("MaxPoolWithArgmax")
def max_pool_with_argmax(
    x: Value, *, ksize: Sequence[int], strides: Sequence[int], padding: str, include_batch_in_index: int = 0
) -> list[Value] | None:
    """The first of equal values wins."""
    slides = _slides(ksize, strides, [padding] * 4)
    if _suits_tf2onnx(x, slides, "NHWC"):
        return None
    windows, counted = Windows(x, 4, slides), x.sizes(0 if include_batch_in_index else 1, 4)
    places = counted.product().count_up().reshape(*[] if include_batch_in_index else [1], counted)
    values = windows.of(x)
    best = values.apply("ReduceMax", windows.taps)
    candidates = (values < best).where(counted.product(), windows.of(places))
    return [best.apply("Squeeze", windows.taps), candidates.apply("ReduceMin", windows.taps, keepdims=0)]


@translates("AvgPool", "AvgPool3D")
def average_pool(
    x: Value, *, ksize: Sequence[int], strides: Sequence[int], padding: str, data_format: str = "NHWC"
) -> Value | None:
    slides = _slides(ksize, strides, [padding] * len(ksize))
    refuse_ambiguous(x, len(ksize), slides)
    if _suits_tf2onnx(x, slides, data_format):
        return None
    windows = Windows(x, len(ksize), slides)
    values = windows.of(x.cast(np.float64 if x.dtype == np.float64 else np.float32))
    if padding == "VALID":
        return values.apply("ReduceMean", windows.taps, keepdims=0).cast(x.dtype)
    total = windows.masked(values, 0).apply("ReduceSum", windows.taps, keepdims=0)
    return (total / windows.inside.cast(total.dtype).apply("ReduceSum", windows.taps, keepdims=0)).cast(x.dtype)


@translates("Dilation2D")
def dilation(x: Value, kernel: Value, *, strides: Sequence[int], rates: Sequence[int], padding: str) -> Value:
    """Morphology's: the greatest sum of a pixel and the kernel."""
    slides = [Slide(axis, kernel.sizes(axis - 1, axis), strides[axis], rates[axis], padding) for axis in (1, 2)]
    windows = Windows(x, 4, slides)
    sums = windows.of(x) + kernel.apply("Unsqueeze", [1])
    return windows.masked(sums, lowest(x.dtype)).apply("ReduceMax", windows.taps, keepdims=0)


def _slides(
    sizes: Sequence[int | Value], strides: Sequence[int | Value], margins: Sequence[str | Sequence[int]]
) -> list[Slide]:
    """For every axis but the batch, since TensorFlow also pools over channels."""
    return [Slide(axis, sizes[axis], strides[axis], padding=margins[axis]) for axis in range(1, len(sizes))]


def _suits_tf2onnx(x: Value, slides: Sequence[Slide], data_format: str) -> bool:
    """It pools over space only, and takes other types through float32."""
    rank = len(slides) + 1
    spatial = [slide for slide in slides if slide.axis in spatial_axes(data_format, rank)]
    if any(slide.size != 1 or slide.stride != 1 for slide in slides if slide not in spatial):
        return False
    return x.dtype in (np.float16, np.float32, np.float64) and suits_auto_pad(x, spatial, widest_gap=0)


def _greatest(x: Value, slides: Sequence[Slide]) -> Value:
    """The padding needs no mask, since the nearest element is in the same window."""
    windows = Windows(x, len(slides) + 1, slides)
    return windows.of(x).apply("ReduceMax", windows.taps, keepdims=0)

"""Batch normalisation and local response normalisation."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from onnxcl.converters.handlers.sliding import Slide, Windows, channels_first, in_format, spatial_axes
from onnxcl.converters.handlers.values import Value, translates


@translates("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1,
    data_format: str = "NHWC",
    is_training: int = 1,
    result_types: Sequence[DTypeLike],
) -> list[Value]:
    """The result, the moving mean and variance, the mean and variance that were used, and V3's unused workspace."""
    rank, wide = len(data_format), x.cast(scale.dtype)
    moving = used = [mean, variance]
    if is_training:
        space = spatial_axes(data_format, rank)
        axes = [0, *space]
        centre = wide.apply("ReduceMean", axes)
        deviation = wide - centre
        used = [centre.apply("Squeeze", axes), (deviation * deviation).apply("ReduceMean", axes, keepdims=0)]
        count = (x.size(0) * x.sizes(space.start, space.stop).product()).cast(scale.dtype)
        moving = [used[0], used[1] * (count / (count - 1).apply("Max", 1))]
        if (rate := exponential_avg_factor) != 1:
            moving = [old * (1 - rate) + new * rate for old, new in zip((mean, variance), moving, strict=True)]
    y = channels_first(wide, data_format, rank).apply("BatchNormalization", scale, offset, *used, epsilon=epsilon)
    results = [in_format(y, data_format, rank).cast(x.dtype), *moving, *used, x.constant(0, scale.dtype)]
    return results[: len(result_types)]


@translates("LRN")
def local_response_norm(
    x: Value, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Value | None:
    if alpha > 0 and beta > 0:  # onnxruntime takes no others
        return None
    wide = x.cast(np.float32)
    windows = Windows(x, 4, [Slide(3, 2 * depth_radius + 1, 1, padding="SAME")])
    energy = windows.masked(windows.of(wide * wide), 0).apply("ReduceSum", windows.taps, keepdims=0)
    return (wide * (energy * alpha + bias).apply("Pow", -beta)).cast(x.dtype)

"""Batch normalisation and local response normalisation."""

import numpy as np

from onnxcl.converters.handlers.sliding import Slide, Windows, channels_first, in_format, spatial_axes
from onnxcl.converters.handlers.values import Value, translates


@translates("FusedBatchNormV3")
def batch_norm_v3(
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
) -> list[Value]:
    """The last result is room for cuDNN, and holds nothing."""
    results = batch_norm(
        x,
        scale,
        offset,
        mean,
        variance,
        epsilon=epsilon,
        exponential_avg_factor=exponential_avg_factor,
        data_format=data_format,
        is_training=is_training,
    )
    return [*results, x.constant(0, scale.dtype)]


@translates("FusedBatchNorm", "FusedBatchNormV2")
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
) -> list[Value]:
    """The result, the moving mean and variance, and the mean and variance that were used."""
    rank, wide = len(data_format), x.cast(scale.dtype)
    moving = used = [mean, variance]
    if is_training:
        space = spatial_axes(data_format, rank)
        axes = [0, *space]
        centre = wide.apply("ReduceMean", axes)
        deviation = wide - centre
        used = [centre.apply("Squeeze", axes), (deviation * deviation).apply("ReduceMean", axes, keepdims=0)]
        count = (x.sizes(0, 1) * x.sizes(space.start, space.stop).product()).cast(scale.dtype)
        moving = [used[0], used[1] * (count / (count - 1).apply("Max", 1))]
        if (share := exponential_avg_factor) != 1:
            moving = [old * (1 - share) + new * share for old, new in zip((mean, variance), moving, strict=True)]
    y = channels_first(wide, data_format, rank).apply("BatchNormalization", scale, offset, *used, epsilon=epsilon)
    return [in_format(y, data_format, rank).cast(x.dtype), *moving, *used]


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

"""Convolutions, and transposed ones, which TensorFlow writes as a convolution's gradient.

The last operand, `bias`, is there where a BiasAdd has been taken in, and in TFLite.
"""

from collections.abc import Sequence

import numpy as np

from onnxcl.converters.handlers.sliding import (
    Geometry,
    Slide,
    channels_first,
    in_format,
    known_sizes,
    refuse_ambiguous,
    spatial_axes,
    suits_auto_pad,
)
from onnxcl.converters.handlers.values import Value, translates


@translates("Conv2D", "Conv3D")
def convolution(x: Value, kernel: Value, bias: Value | None = None, *, geometry: Geometry) -> Value | None:
    rank, slides = geometry.rank, _slides(kernel, geometry)
    refuse_ambiguous(x, rank, slides)
    channels, per_group = known_sizes(x, rank)[geometry.channel_axis], known_sizes(kernel, rank)[-2]
    groups = channels // per_group if channels and per_group else 1
    if _suits_tf2onnx(x, kernel, slides) and (rank == 4 or groups == 1):
        return None
    return _convolved(x, kernel, bias, slides, groups, geometry.data_format)


@translates("DepthwiseConv2dNative")
def depthwise_convolution(
    x: Value, kernel: Value, bias: Value | None = None, *, geometry: Geometry, depth_multiplier: int = 1
) -> Value | None:
    """`depth_multiplier` is TFLite's, whose kernels have all their filters on the third axis."""
    slides, filters = _slides(kernel, geometry), known_sizes(kernel, 4)[2]
    groups = known_sizes(x, 4)[geometry.channel_axis] or (filters or 0) // max(depth_multiplier, 1)
    if _suits_tf2onnx(x, kernel, slides) and filters == groups * depth_multiplier:
        return None
    return _convolved(x, _one_channel_each(kernel), bias, slides, _required_groups(groups), geometry.data_format)


def _slides(kernel: Value, geometry: Geometry) -> list[Slide]:
    axes = spatial_axes(geometry.data_format, geometry.rank)
    return [geometry.slide(axis, kernel.size(number)) for number, axis in enumerate(axes)]


def _suits_tf2onnx(x: Value, kernel: Value, slides: Sequence[Slide]) -> bool:
    return x.has_rank and None not in known_sizes(kernel, len(slides) + 2) and suits_auto_pad(x, slides)


def _required_groups(channels: int | None) -> int:
    if not channels:
        raise ValueError("its number of channels is unknown")
    return channels


def _one_channel_each(kernel: Value) -> Value:
    """A depthwise kernel as that of a convolution with a group for each channel."""
    return kernel.reshape(kernel.sizes(0, 2), 1, kernel.sizes(2, 4).product())


def _filters_first(kernel: Value, rank: int) -> Value:
    return kernel.transpose(rank - 1, rank - 2, *range(rank - 2))


def _convolved(
    x: Value, kernel: Value, bias: Value | None, slides: Sequence[Slide], groups: int, data_format: str
) -> Value:
    rank = len(slides) + 2
    before, after = zip(*(slide.margins(x) for slide in slides), strict=True)
    attributes = {"strides": [slide.stride for slide in slides], "dilations": [slide.dilation for slide in slides]}
    x = channels_first(x, data_format, rank)
    if (pads := x.vector(*before, *after).known) is not None:
        attributes["pads"] = pads.tolist()
    else:
        x = x.apply("Pad", x.vector(0, 0, *before, 0, 0, *after))
    kernel = _filters_first(kernel, rank)
    operands = [kernel] if bias is None else [kernel, bias]
    return in_format(x.apply("Conv", *operands, group=groups, **attributes), data_format, rank)


@translates("DepthwiseConv2dNativeBackpropInput")
def transposed_depthwise_convolution(
    sizes: Value, kernel: Value, x: Value, *, geometry: Geometry, result_shape: Sequence[int] | None
) -> Value:
    wanted = list(result_shape or [-1] * 4)
    wanted[geometry.channel_axis] = _required_groups(kernel.shape[2])
    return transposed_convolution(sizes, _one_channel_each(kernel), x, geometry=geometry, result_shape=wanted)


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_convolution(
    sizes: Value,
    kernel: Value,
    x: Value,
    bias: Value | None = None,
    *,
    geometry: Geometry,
    result_shape: Sequence[int] | None,
) -> Value:
    """The whole result, less the padding. The size that is asked for may also exceed it, by less than a stride."""
    rank, data_format, sizes = geometry.rank, geometry.data_format, sizes.cast(np.int64)
    axes = spatial_axes(data_format, rank)
    space, wanted = slice(axes.start, axes.stop), list(result_shape or [-1] * rank)
    is_spatial = known_sizes(sizes, 1) == [rank - 2]  # the batch and the channels may be left out
    size = sizes if is_spatial else sizes.part(axes.start, axes.stop)
    size = size if -1 in wanted[space] else x.constant(wanted[space])
    depth = geometry.channel_axis
    channels, per_group = wanted[depth], known_sizes(kernel, rank)[-2]
    groups = channels // per_group if channels > 0 and per_group else 1
    if not is_spatial and (channels < 0 or not per_group):  # ONNX must know the groups beforehand
        size = size.refusing(sizes.entry(depth) - kernel.size(rank - 2))

    stride, dilation = np.array(geometry.strides[space]), np.array(geometry.dilations[space])
    reach = (kernel.sizes(0, rank - 2) - 1) * x.constant(dilation) + 1
    whole = (x.sizes(axes.start, axes.stop) - 1) * x.constant(stride) + reach
    if geometry.padding == "SAME":
        before = (whole - size).at_least(0) / 2
    elif geometry.padding == "EXPLICIT":
        before = x.constant(geometry.explicit_paddings[::2][space])
    else:
        before = x.constant([0] * (rank - 2))
    after = whole - size - before

    attributes = {"strides": stride.tolist(), "dilations": dilation.tolist(), "group": groups}
    if (window := kernel.sizes(0, rank - 2).known) is not None:
        attributes["kernel_shape"] = window.tolist()
    x, kernel = channels_first(x, data_format, rank), _filters_first(kernel, rank)
    if (start := before.known) is not None and (end := after.known) is not None and (-end < stride).all():
        pads, extra = [*start.tolist(), *np.maximum(end, 0).tolist()], np.maximum(-end, 0).tolist()
        operands = [kernel] if bias is None else [kernel, bias]
        y = x.apply("ConvTranspose", *operands, pads=pads, output_padding=extra, **attributes)
    else:
        y = x.apply("ConvTranspose", kernel, **attributes).apply("Pad", x.vector(0, 0, -before, 0, 0, -after))
        y = y if bias is None else y + bias.unsqueeze(*range(1, rank - 1))
    return in_format(y, data_format, rank)

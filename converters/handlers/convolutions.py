"""Convolutions, and transposed ones, which TensorFlow writes as a convolution's gradient.

The last operand, `bias`, is there where a BiasAdd has been taken in, and in TFLite.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcl.converters.handlers.sliding import (
    Slide,
    channels_first,
    in_format,
    known_sizes,
    paddings,
    refuse_ambiguous,
    spatial_axes,
    suits_auto_pad,
)
from onnxcl.converters.handlers.values import Value, translates


@translates("Conv2D", "Conv3D")
def convolution(
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int],
    padding: str,
    dilations: Sequence[int] = (1,) * 5,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Value | None:
    rank = len(strides)
    slides = _slides(kernel, strides, dilations, paddings(padding, explicit_paddings, rank), data_format)
    refuse_ambiguous(x, rank, slides)
    channels, per_group = _channels(known_sizes(x, rank), data_format), known_sizes(kernel, rank)[-2]
    groups = channels // per_group if channels and per_group else 1
    if _suits_tf2onnx(x, kernel, slides) and (rank == 4 or groups == 1):
        return None
    return _convolved(x, kernel, bias, slides, groups, data_format)


@translates("DepthwiseConv2dNative")
def depthwise_convolution(
    x: Value,
    kernel: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int],
    padding: str,
    dilations: Sequence[int] = (1,) * 4,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
    depth_multiplier: int = 1,  # TFLite's, whose kernels have all their filters on the third axis
) -> Value | None:
    slides = _slides(kernel, strides, dilations, paddings(padding, explicit_paddings, 4), data_format)
    filters = known_sizes(kernel, 4)[2]
    groups = _channels(known_sizes(x, 4), data_format) or (filters or 0) // max(depth_multiplier, 1)
    if _suits_tf2onnx(x, kernel, slides) and filters == groups * depth_multiplier:
        return None
    return _convolved(x, _one_channel_each(kernel), bias, slides, _required_groups(groups), data_format)


def _slides(
    kernel: Value, strides: Sequence[int], dilations: Sequence[int], margins: Sequence[Any], data_format: str
) -> list[Slide]:
    return [
        Slide(axis, kernel.sizes(number, number + 1), strides[axis], dilations[axis], margins[axis])
        for number, axis in enumerate(spatial_axes(data_format, len(strides)))
    ]


def _channels(shape: Sequence[int | None], data_format: str) -> int | None:
    return shape[-1 if data_format.endswith("C") else 1]


def _suits_tf2onnx(x: Value, kernel: Value, slides: Sequence[Slide]) -> bool:
    is_ranked = x.graph.get_shape(x.name) is not None
    return is_ranked and None not in known_sizes(kernel, len(slides) + 2) and suits_auto_pad(x, slides)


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
    operands = [_filters_first(kernel, rank)] + ([] if bias is None else [bias])
    return in_format(x.apply("Conv", *operands, group=groups, **attributes), data_format, rank)


@translates("DepthwiseConv2dNativeBackpropInput")
def transposed_depthwise_convolution(
    sizes: Value,
    kernel: Value,
    x: Value,
    *,
    strides: Sequence[int],
    padding: str,
    result_shape: Sequence[int] | None,
    dilations: Sequence[int] = (1,) * 4,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Value:
    wanted = list(result_shape or [-1] * 4)
    wanted[-1 if data_format == "NHWC" else 1] = _required_groups(kernel.shape[2])
    return transposed_convolution(
        sizes,
        _one_channel_each(kernel),
        x,
        strides=strides,
        padding=padding,
        result_shape=wanted,
        dilations=dilations,
        explicit_paddings=explicit_paddings,
        data_format=data_format,
    )


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_convolution(
    sizes: Value,
    kernel: Value,
    x: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int],
    padding: str,
    result_shape: Sequence[int] | None,
    dilations: Sequence[int] = (1,) * 5,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Value:
    """The whole result, less the padding. The size that is asked for may also exceed it, by less than a stride."""
    rank, sizes = len(strides), sizes.cast(np.int64)
    axes = spatial_axes(data_format, rank)
    space, wanted = slice(axes.start, axes.stop), list(result_shape or [-1] * rank)
    is_spatial = known_sizes(sizes, 1) == [rank - 2]  # the batch and the channels may be left out
    size = sizes if is_spatial else sizes.part(axes.start, axes.stop)
    size = size if -1 in wanted[space] else x.constant(wanted[space])
    depth = rank - 1 if axes.start == 1 else 1
    channels, per_group = wanted[depth], known_sizes(kernel, rank)[-2]
    groups = channels // per_group if channels > 0 and per_group else 1
    if not is_spatial and (channels < 0 or not per_group):  # ONNX must know the groups beforehand
        size = size.refusing(sizes.part(depth, depth + 1) - kernel.sizes(rank - 2, rank - 1))

    stride, dilation = np.array(strides[space]), np.array(dilations[space])
    reach = (kernel.sizes(0, rank - 2) - 1) * x.constant(dilation) + 1
    whole = (x.sizes(axes.start, axes.stop) - 1) * x.constant(stride) + reach
    if padding == "SAME":
        before = (whole - size).at_least(0) / 2
    else:
        before = x.constant(explicit_paddings[::2][space] if padding == "EXPLICIT" else [0] * (rank - 2))
    after = whole - size - before

    steps = {"strides": stride.tolist(), "dilations": dilation.tolist(), "group": groups}
    if (window := kernel.sizes(0, rank - 2).known) is not None:
        steps["kernel_shape"] = window.tolist()
    x, kernel = channels_first(x, data_format, rank), _filters_first(kernel, rank)
    if (start := before.known) is not None and (end := after.known) is not None and (-end < stride).all():
        pads, extra = [*start.tolist(), *np.maximum(end, 0).tolist()], np.maximum(-end, 0).tolist()
        y = x.apply("ConvTranspose", kernel, *[bias] * (bias is not None), pads=pads, output_padding=extra, **steps)
    else:
        y = x.apply("ConvTranspose", kernel, **steps).apply("Pad", x.vector(0, 0, -before, 0, 0, -after))
        y = y if bias is None else y + bias.apply("Unsqueeze", list(range(1, rank - 1)))
    return in_format(y, data_format, rank)

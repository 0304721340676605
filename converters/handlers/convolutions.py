"""Transposed convolutions, which TensorFlow writes as a convolution's gradient."""

from collections.abc import Sequence

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def transposed_convolution(
    sizes: Value,
    kernel: Value,
    x: Value,
    bias: Value | None = None,  # where tf2onnx has taken in a BiasAdd
    *,
    strides: Sequence[int],
    padding: str,
    result_shape: Sequence[int] | None,
    dilations: Sequence[int] = (1,) * 5,
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Value | None:
    """The whole result, less the padding. The size that is asked for may also exceed it, by less than a stride."""
    *window, channels, _ = kernel.shape
    rank, is_last = kernel.rank, data_format.endswith("C")
    wanted = list(result_shape or [-1] * rank)
    if None in window or wanted[-1 if is_last else 1] not in (-1, channels):
        return None  # a grouped one
    first = 1 if is_last else 2
    space = slice(first, first + rank - 2)
    stride, dilation = np.array(strides[space]), np.array(dilations[space])
    size = x.constant(wanted[space]) if -1 not in wanted[space] else sizes.cast(np.int64).part(first, space.stop)
    whole = (x.sizes(first, space.stop) - 1) * x.constant(stride) + x.constant((np.array(window) - 1) * dilation + 1)
    if padding == "SAME":
        before = (whole - size).at_least(0) / 2
    else:
        before = x.constant(explicit_paddings[::2][space] if padding == "EXPLICIT" else [0] * (rank - 2))
    after = whole - size - before

    x = x.transpose(0, rank - 1, *range(1, rank - 1)) if is_last else x
    kernel = kernel.transpose(rank - 1, rank - 2, *range(rank - 2))
    steps = {"strides": stride.tolist(), "dilations": dilation.tolist(), "kernel_shape": window}
    if (start := before.known) is not None and (end := after.known) is not None and (-end < stride).all():
        pads, extra = [*start.tolist(), *np.maximum(end, 0).tolist()], np.maximum(-end, 0).tolist()
        y = x.apply("ConvTranspose", kernel, *[bias] * (bias is not None), pads=pads, output_padding=extra, **steps)
    else:
        y = x.apply("ConvTranspose", kernel, **steps).apply("Pad", x.vector(0, 0, -before, 0, 0, -after))
        y = y if bias is None else y + bias.apply("Unsqueeze", list(range(1, rank - 1)))
    return y.transpose(0, *range(2, rank), 1) if is_last else y

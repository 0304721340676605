"""The transpose of a convolution: its gradient, and ONNX's ConvTranspose."""

from collections.abc import Sequence
from dataclasses import replace

from onnxcl.graph.dims import Dim, ceil_div, product, same, smaller
from onnxcl.graph.primitives import Conv, replaced
from onnxcl.graph.tensor import Tensor


def transposed_in_parts(conv: Conv, x: Tensor, weights: Tensor, margins: Sequence[Dim], sizes: Sequence[Dim]) -> Tensor:
    """`transposed` without the zeros that fill up a kernel, by which an infinity in `x` would spoil its neighbours.

    The taps beyond a multiple of the stride become a transposed convolution of their own.
    """
    for axis, stride in enumerate(_phased_strides(conv, weights)):
        whole = weights.shape[axis] // stride * stride
        if 0 < whole < weights.shape[axis]:
            first, rest = weights.slice(axis, 0, whole), weights.slice(axis, whole, weights.shape[axis] - whole)
            later = replaced(tuple(margins), axis, margins[axis] - whole)
            leading = transposed_in_parts(conv, x, first, margins, sizes)
            return leading + transposed_in_parts(conv, x, rest, later, sizes)
    return transposed(conv, x, weights, margins, sizes)


def transposed(conv: Conv, x: Tensor, weights: Tensor, margins: Sequence[Dim], sizes: Sequence[Dim]) -> Tensor:
    """The transpose of `conv` applied to `x`, cropped along each spatial axis to `sizes`, starting at `margins`.

    With a stride, each tap only ever meets one phase of the image's places. The phases become further features of one
    convolution without a stride, and are then interleaved, so nothing is multiplied by a gap.
    """
    *kernel, group_channels, features = weights.shape
    space = len(kernel)
    strides = _phased_strides(conv, weights)
    for axis in reversed(range(space)):
        stride, step = strides[axis], conv.strides[axis] // strides[axis]
        taps, phases = ceil_div(kernel[axis], stride), smaller(kernel[axis], stride)
        weights = weights.pad(axis, 0, taps * phases - kernel[axis])
        weights = weights.reshape(replaced(weights.shape, axis, taps, phases)).flip(axis)
        first, last = margins[axis] // stride, (margins[axis] + sizes[axis] - 1) // stride
        before, after = (taps - 1) * conv.dilations[axis] - first, last - (x.shape[axis + 1] - 1) * step
        x = x.pad(axis + 1, before, after, step=step)

    end = 2 * space
    all_taps, all_phases = weights.shape[0:end:2], weights.shape[1:end:2]
    weights = weights.reshape((*weights.shape[:-1], conv.groups, features // conv.groups))
    weights = weights.permute([*range(0, end, 2), end + 2, end + 1, *range(1, end, 2), end])
    weights = weights.reshape((*all_taps, features // conv.groups, conv.groups * product(all_phases) * group_channels))
    result = Tensor.make(replace(conv, strides=(1,) * space), x, weights)
    result = result.reshape((*result.shape[:-1], conv.groups, *all_phases, group_channels))
    pairs = (axis for place in range(1, space + 1) for axis in (place, place + space + 1))
    result = result.permute([0, *pairs, space + 1, end + 2])
    for axis, (stride, margin) in enumerate(zip(strides, margins, strict=True), 1):
        result = result.pad(axis + 1, 0, stride - result.shape[axis + 1])
        result = result.reshape((*result.shape[:axis], result.shape[axis] * stride, *result.shape[axis + 2 :]))
        result = result.slice(axis, margin % stride, sizes[axis - 1])
    return result.reshape((x.shape[0], *sizes, conv.groups * group_channels))


def _phased_strides(conv: Conv, weights: Tensor) -> list[int]:
    """The strides that become phases. With the others, the image keeps its gaps."""
    is_depthwise = conv.groups > 1 and same(weights.shape[-2], 1)  # phases would come between its channels
    return [1 if d > 1 or is_depthwise else s for s, d in zip(conv.strides, conv.dilations, strict=True)]

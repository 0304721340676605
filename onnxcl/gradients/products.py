"""The gradients of matrix products and convolutions. Each is again such a product, of views."""

from __future__ import annotations

from onnxcl.graph.dims import Dim, Shape, ceil_div, product, same, smaller
from onnxcl.graph.primitives import Conv, replaced
from onnxcl.graph.tensor import Tensor, conv
from onnxcl.graph.views import Pad


def summed_product(a: Tensor, g: Tensor, shape: Shape) -> Tensor:
    """aᵀ g. The leading axes along which `shape` was broadcast join the sum, so that one product does it all."""
    lead = range(g.rank - 2)
    shared = [axis for axis in lead if same(shape[axis], 1)]
    order = [*(axis for axis in lead if axis not in shared), *shared, g.rank - 2, g.rank - 1]
    terms = product(g.shape[axis] for axis in (*shared, -2))

    def stacked(x: Tensor) -> Tensor:
        whole = x.broadcast_to((*g.shape[:-1], x.shape[-1]))
        return whole.permute(order).reshape((product(shape[:-2]), terms, x.shape[-1]))

    return (stacked(a).move_axis(-1, -2) @ stacked(g)).reshape(shape)


def image_gradient(op: Conv, x: Tensor, weights: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The image without its padding, which nobody wants a gradient for, and its cotangent.

    With a stride, each tap only ever meets one phase of the image's places. The phases become further features of one
    convolution without a stride, and are then interleaved.
    """
    *kernel, run, features = weights.shape
    space = len(kernel)
    margins: list[Dim] = [0] * space
    while isinstance(x.op, Pad) and x.op.step == 1 and 0 < x.op.axis <= space:
        margins[x.op.axis - 1] += x.op.before
        (x,) = x.inputs
    strides = [stride if dilation == 1 else 1 for stride, dilation in zip(op.strides, op.dilations, strict=True)]
    for axis in reversed(range(space)):
        stride, step = strides[axis], op.strides[axis] // strides[axis]
        taps, phases = ceil_div(kernel[axis], stride), smaller(kernel[axis], stride)
        weights = weights.pad(axis, 0, taps * phases - kernel[axis])
        weights = weights.reshape(replaced(weights.shape, axis, taps, phases)).flip(axis)
        first, last = margins[axis] // stride, (margins[axis] + x.shape[axis + 1] - 1) // stride
        before, after = (taps - 1) * op.dilations[axis] - first, last - (g.shape[axis + 1] - 1) * step
        g = g.pad(axis + 1, before, after, step=step)

    end = 2 * space
    all_taps, all_phases = weights.shape[0:end:2], weights.shape[1:end:2]
    weights = weights.reshape((*weights.shape[:-1], op.groups, features // op.groups))
    weights = weights.permute([*range(0, end, 2), end + 2, end + 1, *range(1, end, 2), end])
    weights = weights.reshape((*all_taps, features // op.groups, op.groups * product(all_phases) * run))
    result = conv(g, weights, [1] * space, op.dilations, op.groups)
    result = result.reshape((*result.shape[:-1], op.groups, *all_phases, run))
    pairs = (axis for place in range(1, space + 1) for axis in (place, place + space + 1))
    result = result.permute([0, *pairs, space + 1, end + 2])
    for axis, (stride, margin) in enumerate(zip(strides, margins, strict=True), 1):
        result = result.pad(axis + 1, 0, stride - result.shape[axis + 1])
        result = result.reshape((*result.shape[:axis], result.shape[axis] * stride, *result.shape[axis + 2 :]))
        result = result.slice(axis, margin % stride, x.shape[axis])
    return x, result.reshape(x.shape)

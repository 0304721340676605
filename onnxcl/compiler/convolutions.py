"""Turn convolutions, and the gradients of their weights, into products of an image's windows."""

import numpy as np

from onnxcl.compiler import winograd
from onnxcl.compiler.products import addressable, contract_in_parts, is_tiled, matmul, operands_for
from onnxcl.graph.dims import hint, product, same
from onnxcl.graph.dtypes import FLOAT32, widened
from onnxcl.graph.primitives import Conv, Copy, Correlate
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Pad, Permute
from onnxcl.plan.target import Target

_MANY = 64
_NARROW_GROUP = 32  # channels; up to here, storing the padding costs less than looking out for it at every tap
_SHORT_RUN = 8  # channels; with fewer, a tap has too little work to pay for its address


def convolution(op: Conv, x: Tensor, weights: Tensor, target: Target, *, is_exact: bool) -> Tensor:
    """The result's elements in the right order. Where it `is_exact`, sums of whole numbers must come out whole."""
    may_round = not is_exact and (weights.value is None or np.isfinite(weights.value).all())
    if may_round and (size := winograd.choose_size(op, x, weights.shape, weights, target)):
        return winograd.convolve(x, weights, op.dilations, size, target)
    *kernel, run, features = weights.shape
    taps, columns, space = product(kernel), features // op.groups, len(kernel)
    if target.backend == "cpu" and op.groups > 1 and same(run, 1):
        x = _channels_last(x)
    elif target.backend == "cpu" and op.groups > 1 and isinstance(x.op, Pad) and hint(run) <= _NARROW_GROUP:
        x = Tensor.make(Copy(), x)
    x = x.reshape((*x.shape[:-1], op.groups, run))

    def windows(image: Tensor) -> Tensor:
        """[N, *places, *kernel, groups, run]"""
        return image.windows(kernel, op.strides, op.dilations)

    rows = product(windows(x).shape[: 1 + space])
    right = weights.reshape((taps, run, op.groups, columns)).permute((2, 0, 1, 3))
    # An image's last layer has few features, but reads far too much for a plain sum.
    is_narrow = op.groups == 1 and widened(x.dtype) == FLOAT32 and hint(rows) >= _MANY and hint(taps * run) >= _MANY
    if (op.groups > 1 and same(run, 1)) or not (is_tiled(rows, right, target) or is_narrow):
        patches, factors = windows(x.widen()), weights.widen().reshape((*kernel, run, op.groups, columns))
        terms = patches.reshape((*patches.shape, 1)) * factors.move_axis(-2, -3)
        return terms.sum([*range(1 + space, 1 + 2 * space), -2], keepdims=True)

    operands = operands_for(x, right, target)
    if operands == "fp32" and op.groups == op.dilations[-1] == 1 and hint(run) < _SHORT_RUN:
        taps, right = product(kernel[:-1]), right.reshape((1, product(kernel[:-1]), kernel[-1] * run, columns))

    def as_left(image: Tensor) -> Tensor:
        # Where the taps were merged above, a whole row of a window is one run, once its padding is stored.
        length = right.shape[2] if operands == "fp32" else image.shape[-1]
        return windows(image).reshape((rows, taps, op.groups, length)).permute((2, 0, 1, 3))

    left = addressable(x, as_left, operands, target)
    return contract_in_parts(left, right, operands, "along", target).permute((1, 0, 2))


def _channels_last(x: Tensor) -> Tensor:
    """Transposed into memory if it lies otherwise, since each element is read for every tap."""
    if isinstance(x.op, Pad):
        return Tensor.make(x.op, _channels_last(x.inputs[0]))
    return Tensor.make(Copy(), x) if isinstance(x.op, Permute) and x.op.order[-1] != x.rank - 1 else x


def correlation(op: Correlate, x: Tensor, g: Tensor, target: Target) -> Tensor:
    """Likewise: the image's windows by the cotangent, summed over every image and place."""
    if size := winograd.choose_size(op.conv, x, op.shape, g, target):
        return winograd.correlate(x, g, size, target)
    (*kernel, run, features), groups = op.shape, op.conv.groups
    space, places, columns = len(kernel), product(g.shape[:-1]), features // groups
    windows = x.reshape((*x.shape[:-1], groups, run)).windows(kernel, op.conv.strides, op.conv.dilations)
    if groups > 1 and same(run, 1):  # depthwise: the channels stay innermost, which is what vectors need
        factors = g.reshape((*g.shape[:-1], *[1] * space, groups, columns))
        return (windows.widen() * factors.widen()).sum(range(space + 1))
    left = windows.move_axis(-2, 0).reshape((groups, places, product(kernel) * run)).move_axis(-1, -2)
    products = matmul(left, g.reshape((places, groups, columns)).move_axis(1, 0), target)
    return products.reshape((groups, product(kernel) * run, columns)).move_axis(0, 1)

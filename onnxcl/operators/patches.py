"""Operators that move patches of an image to places that an ordinary window does not describe."""

from collections.abc import Sequence

from onnxcl.errors import InputError, ModelError
from onnxcl.graph.algorithms import scatter
from onnxcl.graph.dims import product
from onnxcl.graph.tensor import Tensor, full, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.checks import in_range, shaped
from onnxcl.operators.registry import operator
from onnxcl.operators.sampling import linear_samples
from onnxcl.operators.windows import Ints, Window


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    axes = Window(pads=pads, strides=strides).axes(x, kernel_shape)
    shape = [*x.shape[:2], *((s.length - 1) * s.stride + s.size - s.before - s.after for s in axes)]
    shape = output_shape.dims() if output_shape else shape
    if len(shape) != x.rank or any(size < 0 for size in shape):
        raise InputError(f"shape {x.shape} cannot be unpooled to {shape}")
    places = in_range(shaped(indices, x.shape, "the index"), product(shape))
    return scatter(full([product(shape)], 0, x.dtype), [places], x).reshape(shape)


@operator("Col2Im", since=18)
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """Axis by axis, each element of the image sums the taps that fall on it."""
    image, block = image_shape.dims(), block_shape.dims()
    if any(size < 1 for size in (*image, *block)) or x.rank != 3 or x.shape[1] % product(block):
        raise ModelError(f"shape {x.shape} does not hold blocks of shape {block} for an image of shape {image}")
    batch, channels = x.shape[0], x.shape[1] // product(block)
    blank = full((batch, channels, *image), 0, x.dtype)
    axes = Window(dilations=dilations, pads=pads, strides=strides).axes(blank, block)
    counts = [geometry.count for geometry in axes]
    if x.shape[2] != product(counts):
        raise ModelError(f"the image holds {product(counts)} blocks, not {x.shape[2]}")
    y = x.widen().reshape((batch, channels, *block, *counts))
    for done, (geometry, count) in enumerate(zip(axes, counts, strict=True)):
        # The taps of the axes done are gone, so this axis's windows are always as far from the front.
        place, tap = 1 + len(axes), along(iota(geometry.size), 0, 2)
        start = iota(geometry.length) + geometry.before - tap * geometry.dilation
        window = start / geometry.stride
        hit = (start >= 0) & (window < count) & (window * geometry.stride).equal(start)
        taps = y.move_axis(2, place).gather(place, tap, window.clip(0, count - 1))
        hit = hit.reshape((*hit.shape, *[1] * (len(axes) - 1 - done)))
        y = where(hit, taps, 0).reduce("max" if x.dtype == bool else "add", place)
    return y.cast(x.dtype)


@operator("DeformConv", since=19)
def deformable_convolution(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """Sample every tap of every window, and multiply those by the weights as a matrix."""
    window = Window(dilations=dilations, kernel_shape=kernel_shape, pads=pads, strides=strides)
    kernel = window.kernel_of(w)
    axes = window.axes(x, kernel)
    (batch, channels), features, rank = x.shape[:2], w.shape[0], len(axes)
    if min(group, offset_group) < 1 or w.shape[1] * group != channels or features % group or channels % offset_group:
        raise ModelError(f"weights of shape {w.shape} and their groups do not fit an input of shape {x.shape}")
    counts, taps, images = [geometry.count for geometry in axes], product(kernel), batch * offset_group
    offset = shaped(offset, (batch, offset_group * taps * rank, *counts), "offset").widen()
    offset = offset.reshape((images, *kernel, rank, *counts))
    positions = []
    for axis, geometry in enumerate(axes):
        tap = along(iota(geometry.size) * geometry.dilation, 1 + axis, 1 + 2 * rank)
        start = along(iota(counts[axis]) * geometry.stride - geometry.before, 1 + rank + axis, 1 + 2 * rank)
        shift = offset.slice(1 + rank, axis, 1).reshape((images, *kernel, *counts))
        positions.append((start + tap).cast(shift.dtype) + shift)
    samples = linear_samples(x.widen().reshape((images, channels // offset_group, *x.shape[2:])), positions)
    if mask:
        mask = shaped(mask, (batch, offset_group * taps, *counts), "mask")
        samples = samples * mask.widen().reshape((images, 1, *kernel, *counts))
    depth = w.shape[1] * taps
    y = w.widen().reshape((group, features // group, depth)) @ samples.reshape((batch, group, depth, product(counts)))
    y = y.reshape((batch, features, *counts))
    return (y + along(shaped(bias, (features,), "the bias").widen(), 1, x.rank) if bias else y).cast(x.dtype)

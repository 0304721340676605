"""Operators that give a tensor another shape, or join and split tensors."""

from collections.abc import Sequence

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim, ceil_div, product, same
from onnxcl.graph.primitives import broadcast_shapes
from onnxcl.graph.tensor import Tensor, concat, constant
from onnxcl.operators.axes import distinct_axes, repeat
from onnxcl.operators.registry import operator


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return constant(x.shape[start:end], "int64")


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return constant(x.size, "int64")


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = shape.dims()
    if not allowzero and 0 in asked[x.rank :]:
        raise ModelError(f"a 0 in {asked} copies an axis that shape {x.shape} does not have")
    sizes = [x.shape[axis] if not allowzero and size == 0 else size for axis, size in enumerate(asked)]
    if -1 in sizes:
        free = sizes.index(-1)
        total, known = x.size, product(sizes[:free] + sizes[free + 1 :])
        if known == 0:  # an empty batch, say. As in TensorFlow, the other axes then settle the free size
            total, known = (product(size for size in shape if size > 0) for shape in (x.shape, sizes))
        if known <= 0 or total % known != 0:
            raise ModelError(f"shape {x.shape} cannot become {tuple(asked)}")
        sizes[free] = total // known
    return x.reshape(sizes)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    cut = axis if axis == x.rank else x.axis(axis)
    return x.reshape([product(x.shape[:cut]), product(x.shape[cut:])])


@operator("Squeeze")
def squeeze_by_attribute(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    dropped = distinct_axes(x, axes) or [axis for axis, size in enumerate(x.shape) if size == 1]
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ModelError(f"axes {list(axes)} of shape {x.shape} do not all have size 1")
    return x.reshape(size for axis, size in enumerate(x.shape) if axis not in dropped)


@operator("Squeeze", since=13)
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None:
        return squeeze_by_attribute(x)
    return x if axes.size == 0 else squeeze_by_attribute(x, axes=axes.ints())


@operator("Unsqueeze")
def unsqueeze_by_attribute(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    sizes = list(x.shape)
    for axis in sorted(distinct_axes(x, axes, extra=len(axes))):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    return unsqueeze_by_attribute(x, axes=axes.ints())


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(reversed(range(x.rank)) if perm is None else perm)


@operator("Expand", since=8)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(broadcast_shapes(x.shape, tuple(shape.dims())))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = repeats.dims()
    if len(counts) != x.rank or any(count < 0 for count in counts):
        raise ModelError(f"shape {x.shape} cannot be repeated {counts} times")
    for axis, count in enumerate(counts):
        x = x if same(count, 1) else repeat(x, axis, count, each=False)
    return x


@operator("Concat")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return concat(parts, axis)


@operator("Split")
def split_by_attribute(x: Tensor, *, axis: int = 0, split: Sequence[Dim] = (), outputs: int) -> list[Tensor]:
    length = x.shape[x.axis(axis)]
    sizes = list(split) or [length // outputs] * outputs
    if len(sizes) != outputs or sum(sizes) != length or any(size < 0 for size in sizes):
        parts = f"sizes {sizes}" if split else "equal size"
        raise ModelError(f"axis {axis} of shape {x.shape} cannot be split into {outputs} parts of {parts}")
    return [x.slice(axis, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


@operator("Split", since=13)
def split(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[Tensor]:
    if num_outputs is None:
        return split_by_attribute(x, axis=axis, split=sizes.dims() if sizes else (), outputs=outputs)
    if sizes or num_outputs != outputs:
        raise ModelError("num_outputs must be the number of outputs, and cannot be given together with sizes")
    length = x.shape[x.axis(axis)]
    chunks = [ceil_div(length, outputs)] * (outputs - 1)
    return split_by_attribute(x, axis=axis, split=[*chunks, length - sum(chunks)], outputs=outputs)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape([batch, blocksize, blocksize, depth, height, width]).permute([0, 3, 4, 1, 5, 2])
    else:
        blocks = x.reshape([batch, depth, blocksize, blocksize, height, width]).permute([0, 1, 4, 2, 5, 3])
    return blocks.reshape([batch, depth, height * blocksize, width * blocksize])


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, channels, rows, columns = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape([batch, channels, rows, blocksize, columns, blocksize])
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return blocks.permute(order).reshape([batch, channels * blocksize**2, rows, columns])


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    if x.rank != 4 or blocksize < 1:
        raise ModelError(f"it needs four axes and a positive block size, not shape {x.shape} and {blocksize}")
    if mode not in ("DCR", "CRD"):
        raise ModelError(f"the mode is {mode!r}, not 'DCR' or 'CRD'")

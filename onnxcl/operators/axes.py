"""Small tools for lowerings that work on one axis at a time."""

from collections.abc import Sequence

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim
from onnxcl.graph.primitives import replaced
from onnxcl.graph.tensor import Tensor, iota


def distinct_axes(x: Tensor, axes: Sequence[int] | None, *, extra: int = 0) -> list[int]:
    """`axes` counted from the front, in their own order. None stands for all of them."""
    found = [x.axis(axis, extra=extra) for axis in (range(x.rank) if axes is None else axes)]
    if len(set(found)) < len(found):
        raise ModelError(f"axes {axes} name one axis twice")
    return found


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector` laid along `axis`, ready to broadcast against a tensor of `rank`."""
    return vector.reshape(replaced((1,) * rank, axis, vector.size))


def repeat(x: Tensor, axis: int, count: Dim, *, each: bool) -> Tensor:
    """Repeat each element of an axis (a a b b), or the axis as a whole (a b a b), as a view."""
    size = x.shape[axis]
    single, many = ((size, 1), (size, count)) if each else ((1, size), (count, size))
    copies = x.reshape(replaced(x.shape, axis, *single)).broadcast_to(replaced(x.shape, axis, *many))
    return copies.reshape(replaced(x.shape, axis, size * count))


def element_indices(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """An index for each axis of `x`, as GatherElements and ScatterElements mean them."""
    axis = x.axis(axis)
    if indices.rank != x.rank or any(indices.shape[a] > x.shape[a] for a in range(x.rank) if a != axis):
        raise ModelError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    return [indices if a == axis else along(iota(indices.shape[a]), a, x.rank) for a in range(x.rank)]

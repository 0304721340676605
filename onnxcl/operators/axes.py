"""Small tools for lowerings that work on one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim
from onnxcl.graph.primitives import replaced
from onnxcl.graph.tensor import Tensor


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


def flip(x: Tensor, axis: int) -> Tensor:
    length = x.shape[axis]
    return x if length == 0 else x.slice(axis, length - 1, length, -1)

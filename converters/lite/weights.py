"""The constants of a TensorFlow Lite file as dense arrays, however they are stored."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def decode(data: Bytes, dtype: np.dtype[Any], bits: int | None, shape: Sequence[int], sparsity: Any) -> NDArray[Any]:
    """`bits` is for integers that share a byte."""
    if dtype.kind == "O":
        values = _strings(data)
    else:
        values = _unpacked(data, dtype, bits) if bits else np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    if sparsity is not None and sparsity.dimMetadata:
        return _densified(values, shape, sparsity)
    return values[: math.prod(shape)].reshape(shape)


def _strings(data: Bytes) -> NDArray[Any]:
    """Their count comes first, and then where each starts and where the last ends."""
    (count,) = np.frombuffer(data, "<i4", 1).tolist()
    offsets = np.frombuffer(data, "<i4", count + 1, 4)
    return np.array([data[start:end].tobytes() for start, end in itertools.pairwise(offsets)], object)


def _unpacked(data: Bytes, dtype: np.dtype[Any], bits: int) -> NDArray[Any]:
    """The lowest bits come first. Each is moved to the top of its byte, so that the way back extends its sign."""
    shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return np.ravel((data[:, None] << shifts).view(dtype) >> (8 - bits))


def _densified(values: NDArray[Any], shape: Sequence[int], sparsity: Any) -> NDArray[Any]:
    """A tree with a level, dense or compressed, for each axis and each axis of a block. Its leaves are the values."""
    places: dict[int, NDArray[Any]] = {}  # of the current level's nodes, along each axis so far
    sizes, count = {}, 1
    for axis, level in zip(map(int, sparsity.traversalOrder), sparsity.dimMetadata, strict=True):
        if level.arraySegments is None:
            if count * level.denseSize > math.prod(shape):
                raise ValueError("a sparse tensor has more values than places")
            children, own = level.denseSize, np.tile(np.arange(level.denseSize), count)
        else:
            children = np.diff(np.asarray(level.arraySegments.values, np.int64))
            own = np.asarray(level.arrayIndices.values if children.any() else [], np.int64)
            if children.sum() != len(own):
                raise ValueError("a sparse tensor's segments do not fit its indices")
        places = {above: np.repeat(place, children) for above, place in places.items()} | {axis: own}
        sizes[axis], count = level.denseSize, len(own)
    for inner, axis in enumerate(() if sparsity.blockMap is None else map(int, sparsity.blockMap), len(shape)):
        places[axis] = places[axis] * sizes[inner] + places[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places[axis] for axis in range(len(shape)))] = values[:count]
    return dense

"""What the specification demands of attributes and shapes, where several lowerings need the same check."""

import numpy as np
import onnx

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim, Shape
from onnxcl.graph.dtypes import INT64, DType, element
from onnxcl.graph.tensor import Tensor, iota, where


def dtype_of(code: int) -> DType:
    """The type that an attribute such as Cast's `to` names. One without kernels is an UnsupportedError."""
    try:
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not the number of an element type") from None
    element(dtype)
    return dtype


def broadcastable(x: Tensor, shape: Shape, name: str) -> Tensor:
    """`x`, which must broadcast to `shape` without enlarging it."""
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.rank > len(shape) or not all(own == wanted or own == 1 for own, wanted in sizes):
        raise ModelError(f"{name} has shape {x.shape}, which does not broadcast to {shape}")
    return x


def scalar(x: Tensor, name: str) -> Tensor:
    """`x` with rank 0. Exporters often write a list of one element instead."""
    if x.size != 1:
        raise ModelError(f"{name} must be a scalar, but has shape {x.shape}")
    return x.reshape(())


def shaped(x: Tensor, shape: Shape, name: str) -> Tensor:
    """`x`, which must have exactly this shape."""
    if x.rank != len(shape) or x.shape != shape:
        raise ModelError(f"{name} has shape {x.shape} instead of {shape}")
    return x.reshape(shape)


def in_range(values: Tensor, limit: Dim) -> Tensor:
    """Integers as int64. A call in which one is negative or reaches `limit` fails, as with a gather's bad index."""
    return iota(limit).gather(0, where(values < 0, limit, values.cast(INT64)))


def unless_empty(x: Tensor | None) -> Tensor | None:
    """An optional input. Exporters also leave one out by passing an empty tensor."""
    return None if x is None or x.size == 0 else x


def size_in(x: Tensor, name: str) -> Dim:
    """The one element of `x` as a size. It reads `x` itself, since a reshaped input would have to be computed first."""
    scalar(x, name)
    return x.dims()[0]

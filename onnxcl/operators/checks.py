"""What the specification demands of attributes and shapes, for the lowerings that share a demand."""

from __future__ import annotations

import numpy as np
import onnx

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Shape
from onnxcl.graph.dtypes import DType, element
from onnxcl.graph.tensor import Tensor


def dtype_of(code: int) -> DType:
    """The type that an attribute such as Cast's `to` names. One without kernels is an UnsupportedError."""
    try:
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{code} is not the number of an element type") from None
    element(dtype)
    return dtype


def fitting(x: Tensor, shape: Shape, name: str) -> Tensor:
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

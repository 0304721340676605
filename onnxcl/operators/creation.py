"""Operators that make a tensor from attributes, sizes and positions."""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dims import Dim, ceil_div
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, INT64, Data, element, is_float, is_integer
from onnxcl.graph.node import check_shape
from onnxcl.graph.primitives import Constant
from onnxcl.graph.tensor import Tensor, constant, full, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.checks import dtype_of
from onnxcl.operators.registry import array_of, operator


@operator("Constant")
def constant_node(
    *,
    value: Data | None = None,
    sparse_value: onnx.SparseTensorProto | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Tensor:
    if value_string is not None or value_strings is not None or (value is not None and value.dtype == object):
        raise UnsupportedError("string tensors have no kernels")
    given = [] if value is None else [value]
    if sparse_value is not None:
        given.append(_dense(sparse_value))
    given += [np.array(numbers, FLOAT32) for numbers in (value_float, value_floats) if numbers is not None]
    given += [np.array(numbers, INT64) for numbers in (value_int, value_ints) if numbers is not None]
    if len(given) != 1:
        raise ModelError(f"it must have exactly one value, not {len(given)}")
    return constant(given[0])


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Tensor, *, value: Data | None = None) -> Tensor:
    fill = constant(0, FLOAT32) if value is None else constant(value)
    return fill.reshape([]).broadcast_to(shape.dims())


@operator("Range", since=11)
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = onnx.TensorProto.FLOAT) -> Tensor:
    first, _, step = (x.reshape([]) for x in (start, limit, delta))  # each must have one element
    if is_float(start.dtype) and start.dtype.itemsize == 2:
        if stash_type not in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
            raise UnsupportedError("it counts in a type other than float32 or float64")
        first, step = (x.cast(FLOAT32 if stash_type == onnx.TensorProto.FLOAT else FLOAT64) for x in (first, step))
    count = _range_length(start, limit, delta)
    counted = iota(max(count, 0), first.dtype)
    is_plain = first.value is not None and step.value is not None and first.value == 0 and step.value == 1
    return (counted if is_plain else counted * step + first).cast(start.dtype)


@operator("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise ModelError(f"shape {x.shape} is not that of a matrix")
    return _diagonals(x).equal(k).cast(x.dtype if dtype is None else dtype_of(dtype))


@operator("Trilu", since=14)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise ModelError(f"shape {x.shape} holds no matrices")
    edge = k.reshape([]) if k else full([], 0, INT64)
    return where(_diagonals(x) >= edge if upper else _diagonals(x) <= edge, x, 0)


@operator("OneHot", since=9)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, opset: int) -> Tensor:
    if depth.size != 1 or values.shape != (2,):
        raise ModelError(f"it needs one depth and two values, not shapes {depth.shape} and {values.shape}")
    classes = depth.dims()[0] if _holds_sizes(depth) else depth.ints()[0]
    if classes < 0:
        raise ModelError(f"the depth, {classes}, is negative")
    axis = indices.axis(axis, extra=1)
    hot = indices.cast(INT64).reshape([*indices.shape[:axis], 1, *indices.shape[axis:]])
    if opset >= 11 and element(indices.dtype).kind != "unsigned":
        hot = where(hot < 0, hot + classes, hot)
    off, on = (values.slice(0, number, 1).reshape([]) for number in range(2))
    return where(hot.equal(along(iota(classes), axis, hot.rank)), on, off)


def _dense(sparse: onnx.SparseTensorProto) -> Data:
    """A sparse tensor as an array. ONNX's checker has made sure that the indices fit the shape."""
    values, indices = array_of(sparse.values), array_of(sparse.indices)
    element(values.dtype)
    check_shape(tuple(sparse.dims))
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _holds_sizes(x: Tensor) -> bool:
    """Whether `dims` loses nothing. Floats qualify when they are whole constants, such as a shape that was cast."""
    if is_integer(x.dtype):
        return True
    return isinstance(x.op, Constant) and (x.value is None or all(float(v).is_integer() for v in x.value.flat))


def _range_length(start: Tensor, limit: Tensor, delta: Tensor) -> Dim:
    step = delta.numpy().item()
    if step == 0:
        raise ModelError("its step is 0")
    if all(map(_holds_sizes, (start, limit, delta))):
        distance = limit.dims()[0] - start.dims()[0]
        return ceil_div(distance if step > 0 else -distance, abs(int(step)))
    # The difference is rounded to the inputs' precision and the quotient is not, as in ONNX's shape inference.
    first, last = (x.numpy().astype(x.widen().dtype).flat[0] for x in (start, limit))
    steps = float(last - first) / float(step)
    if not math.isfinite(steps):
        raise ModelError(f"the range from {first} to {last} by {step} has no finite length")
    return math.ceil(steps)


def _diagonals(x: Tensor) -> Tensor:
    """The diagonal that each element of the last two axes lies on: 0 is the main one, and those above are positive."""
    return iota(x.shape[-1]) - along(iota(x.shape[-2]), 0, 2)

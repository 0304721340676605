"""Matrix products, and their relatives."""

from typing import Any

import numpy as np

from onnxcl.converters.handlers.values import Value, concatenate, translates

_MOST_UNKNOWNS = 64  # each takes a step of its own


@translates("MatMul")
def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value | None:
    return batch_matmul(a, b, adj_x=transpose_a, adj_y=transpose_b, result_dtype=a.dtype)


@translates("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, result_dtype: np.dtype[Any]
) -> Value | None:
    """tf2onnx transposes neither integers nor a tensor of unknown rank, and knows one mixture of types."""
    if not adj_x and not adj_y and a.dtype == b.dtype == result_dtype:
        return None
    a, b = _transposed(a) if adj_x else a, _transposed(b) if adj_y else b
    if a.dtype.itemsize == b.dtype.itemsize == 1 and result_dtype == np.int32:
        return a.apply("MatMulInteger", b)
    return a.cast(result_dtype).apply("MatMul", b.cast(result_dtype))


def _transposed(x: Value) -> Value:
    if not x.has_rank:
        return x.apply("Einsum", equation="...ij->...ji")
    return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2)


@translates("MatrixSolve")
def solve(a: Value, b: Value, *, adjoint: bool = False) -> Value:
    """Gauss-Jordan elimination with partial pivoting. Rows are put in their order only at the end."""
    size, dtype = _unknowns(a), b.dtype
    a, b = (_transposed(a) if adjoint else a).widened(), b.widened()
    rows = a.constant(np.arange(size)[:, None])
    is_unused, solution = a.constant(True, bool), []

    def row(x: Value, is_wanted: Value) -> Value:
        return is_wanted.where(x, 0).apply("ReduceSum", [-2])

    for number in range(size):
        column = a.apply("Gather", [number], axis=-1)
        is_pivot = rows.equal(is_unused.where(abs(column), -1).apply("ArgMax", axis=-2))
        is_unused, pivot = is_unused & ~is_pivot, row(column, is_pivot)
        scaled = [(x, row(x, is_pivot) / pivot) for x in (a, b)]
        a, b = (is_pivot.where(unit, x - column * unit) for x, unit in scaled)
        solution.append(is_pivot)
    return concatenate([row(b, is_pivot) for is_pivot in solution], axis=-2).cast(dtype)


@translates("MatrixInverse")
def inverse(a: Value, *, adjoint: bool = False) -> Value:
    return solve(a, a.constant(np.eye(_unknowns(a)), a.dtype), adjoint=adjoint)


def _unknowns(a: Value) -> int:
    size = a.shape[-1] or a.shape[-2]
    if not size or size > _MOST_UNKNOWNS:
        raise ValueError(f"its matrices must have a fixed size, of 1 to {_MOST_UNKNOWNS} rows")
    return size


@translates("Cross")
def cross(a: Value, b: Value) -> Value:
    def rolled(x: Value, steps: int) -> Value:
        return x.apply("Gather", [(axis + steps) % 3 for axis in range(3)], axis=-1)

    return rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)


@translates("L2Loss")
def l2_loss(x: Value) -> Value:
    wide = x.widened()
    return ((wide * wide).apply("ReduceSum", keepdims=0) * 0.5).cast(x.dtype)

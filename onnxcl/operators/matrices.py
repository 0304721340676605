"""Linear algebra beyond plain products."""

import math

from onnxcl.errors import ModelError
from onnxcl.graph.algorithms import scan
from onnxcl.graph.dims import product
from onnxcl.graph.dtypes import BOOL, INT32
from onnxcl.graph.tensor import Tensor, full, iota, where
from onnxcl.operators.axes import along
from onnxcl.operators.checks import in_range, shaped
from onnxcl.operators.registry import operator

_WASTE = 8  # how many times the needed work a matrix product may do, and still beat picking weights row by row


@operator("Det", since=11)
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting. Rows are marked as used rather than swapped."""
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise ModelError(f"shape {x.shape} does not hold square matrices")
    count, size = product(x.shape[:-2]), x.shape[-1]
    matrix, row = along(iota(count, INT32), 0, 2), iota(size, INT32)

    def eliminate(iteration: Tensor, values: list[Tensor]) -> list[Tensor]:
        rest, unused, result = values
        column = rest.gather(2, iteration)
        # A NaN counts as the strongest, so that it reaches the result.
        strength = where(unused, where(column.equal(column), abs(column), math.inf), -1)
        chosen = where(strength < strength.max(1, keepdims=True), size - 1, row).min(1, keepdims=True)
        pivot = column.gather(0, matrix, chosen)
        swaps = (unused & (row < chosen)).cast(INT32).sum(1, keepdims=True)
        unused = unused & ~row.equal(chosen)
        factor = where(unused & ~pivot.equal(0), column / pivot, 0).reshape((count, size, 1))
        return [rest - factor * rest.gather(0, matrix, chosen), unused, result * where((swaps & 1) > 0, -pivot, pivot)]

    wide = x.widen().reshape((count, size, size))
    initial = [wide, full((count, size), True, BOOL), full((count, 1), 1, wide.dtype)]
    return scan(eliminate, initial, size)[2].reshape(x.shape[:-2]).cast(x.dtype)


@operator("GroupedMatMul", since=29)
def grouped_matmul(x: Tensor, w: Tensor, indices: Tensor, bias: Tensor | None = None, *, transB: int = 0) -> Tensor:
    if (x.rank, w.rank, indices.rank) != (2, 3, 2) or (indices.shape[0], w.shape[2 if transB else 1]) != x.shape:
        raise ModelError(f"weights of shape {w.shape} and indices of shape {indices.shape} do not fit shape {x.shape}")
    w = w.move_axis(1, 2) if transB else w
    (tokens, picks), (groups, depth, features) = indices.shape, w.shape
    if indices.size == 0:
        return full((tokens, picks, features), 0, x.dtype)
    indices = in_range(indices, groups)
    if groups <= _WASTE * picks and tokens * picks > groups:
        y = (x.widen() @ w.widen()).gather(0, indices, along(iota(tokens), 0, 2))
    else:
        y = (x.widen().reshape((tokens, 1, depth, 1)) * w.gather(0, indices).widen()).sum(2)
    return (y + shaped(bias, (groups, features), "the bias").gather(0, indices).widen() if bias else y).cast(x.dtype)

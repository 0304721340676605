"""Matrix products, and their relatives."""

from typing import Any

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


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


@translates("Cross")
def cross(a: Value, b: Value) -> Value:
    def rolled(x: Value, steps: int) -> Value:
        return x.apply("Gather", [(axis + steps) % 3 for axis in range(3)], axis=-1)

    return rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)


@translates("L2Loss")
def l2_loss(x: Value) -> Value:
    wide = x.widened()
    return ((wide * wide).apply("ReduceSum", keepdims=0) * 0.5).cast(x.dtype)

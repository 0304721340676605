"""Matrix products."""

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Shape
from onnxcl.graph.dtypes import FLOAT64, is_float
from onnxcl.graph.primitives import broadcast_shapes
from onnxcl.graph.tensor import Tensor
from onnxcl.operators.checks import broadcastable
from onnxcl.operators.registry import operator


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    rows, columns = as_matrices(a, b)
    return (rows @ columns).reshape(product_shape(a, b))


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Tensor:
    if b.rank != 2 or (a.rank != 2 and opset < 29):
        raise ModelError(f"shapes {a.shape} and {b.shape} are not both matrices")
    dtype = a.dtype
    if alpha != 1:  # a 16-bit product may overflow before a small alpha brings it back
        a, b = a.widen(), b.widen()
    y = matmul(a.move_axis(-1, -2) if transA and a.rank > 1 else a, b.permute((1, 0)) if transB else b)
    if not is_float(dtype) and (alpha % 1 or beta % 1):
        y = y.cast(FLOAT64)
    y = _scaled(y, alpha)
    if c is not None and beta != 0:
        bias = _scaled(broadcastable(c, y.shape, "C").cast(y.dtype), beta)
        y = y.cast(bias.dtype) + bias
    return y.cast(dtype)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """A vector counts as a row on the left, and as a column on the right."""
    rows = a.reshape((1, *a.shape)) if a.rank == 1 else a
    return rows, b.reshape((*b.shape, 1)) if b.rank == 1 else b


def product_shape(a: Tensor, b: Tensor) -> Shape:
    """The shape of `a @ b`, without the axes that `as_matrices` adds."""
    columns = b.shape[-1:] if b.rank > 1 else ()
    return (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x.widen() * (factor if is_float(x.dtype) else int(factor))

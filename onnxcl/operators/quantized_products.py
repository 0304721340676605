"""Matrix products and convolutions of quantized values."""

from __future__ import annotations

from onnxcl.graph.dtypes import FLOAT32, INT32
from onnxcl.graph.tensor import Tensor
from onnxcl.operators.axes import along
from onnxcl.operators.checks import fitting, scalar
from onnxcl.operators.convolution import convolution
from onnxcl.operators.linear import as_matrices, matmul, product_shape
from onnxcl.operators.quantization import quantized
from onnxcl.operators.registry import operator
from onnxcl.operators.windows import Ints


@operator("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a, b = a.cast(INT32), b.cast(INT32)
    if a_zero is not None:
        a = a - per_row(a_zero, a, "a_zero_point").cast(INT32)
    if b_zero is not None:
        b = b - fitting(b_zero, b.shape, "b_zero_point").cast(INT32)
    return matmul(a, b)


@operator("ConvInteger", since=10)
def integer_convolution(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    # Padding comes after the shift, and so stands for the zero point.
    x = x.cast(INT32) - x_zero_point.cast(INT32).reshape([]) if x_zero_point else x.cast(INT32)
    w = w.cast(INT32) - along(w_zero_point.cast(INT32), 0, w.rank) if w_zero_point else w.cast(INT32)
    return convolution(
        x, w, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides
    )


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    # As matrices throughout, so that the scales of rows and columns meet the axes that they belong to.
    rows, columns = as_matrices(a, b)
    total = matmul_integer(rows, columns, a_zero, b_zero)
    scale = per_row(a_scale, rows, "a_scale").widen() * fitting(b_scale, columns.shape, "b_scale").widen()
    y = quantized(total.cast(FLOAT32) * (scale / scalar(y_scale, "y_scale").widen()), scalar(y_zero, "y_zero_point"))
    return y.reshape(product_shape(a, b))


def per_row(values: Tensor, matrix: Tensor, name: str) -> Tensor:
    """A left operand's scale or zero point, shaped to broadcast: a vector has one value for each row."""
    column = values.reshape((*values.shape, 1)) if values.rank == 1 and matrix.rank > 1 else values
    return fitting(column, matrix.shape, name)

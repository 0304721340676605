"""Matrix products and convolutions of quantized values."""

from onnxcl.errors import ModelError
from onnxcl.graph.dims import same
from onnxcl.graph.dtypes import FLOAT32, INT32, element, is_float, is_integer
from onnxcl.graph.tensor import Tensor
from onnxcl.operators.axes import along
from onnxcl.operators.checks import broadcastable, scalar
from onnxcl.operators.convolution import convolution
from onnxcl.operators.exact_sums import Factor, centred, exact_convolution, exact_matmul
from onnxcl.operators.linear import as_matrices, product_shape
from onnxcl.operators.quantization import quantized
from onnxcl.operators.registry import operator
from onnxcl.operators.windows import Window


@operator("MatMulInteger", since=10)
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    rows, columns = as_matrices(a, b)
    a_zero = _per_row(a_zero, rows, "a_zero_point") if a_zero else None
    b_zero = broadcastable(b_zero, columns.shape, "b_zero_point") if b_zero else None
    left, right = _factor(rows, a_zero), _factor(columns, b_zero)
    if columns.rank == 2 and _suits_dot_instructions(a_zero, right):
        return (_as_int32(rows, a_zero) @ _as_int32(columns, b_zero)).reshape(product_shape(a, b))
    return exact_matmul(left, right).reshape(product_shape(a, b))


@operator("QLinearMatMul", since=10)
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
    if is_float(a.dtype) or is_float(b.dtype):
        left = rows.cast(FLOAT32) - _per_row(a_zero, rows, "a_zero_point").cast(FLOAT32)
        total = left @ (columns.cast(FLOAT32) - broadcastable(b_zero, columns.shape, "b_zero_point").cast(FLOAT32))
    else:
        total = matmul_integer(rows, columns, a_zero, b_zero)
    scale = _per_row(a_scale, rows, "a_scale").widen() * broadcastable(b_scale, columns.shape, "b_scale").widen()
    return _requantized(total, scale, y_scale, y_zero).reshape(product_shape(a, b))


@operator("ConvInteger", since=10)
def integer_convolution(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, *, window: Window, group: int = 1
) -> Tensor:
    if w.rank < 3:
        raise ModelError(f"weights of shape {w.shape} have no spatial axis")
    # Padding comes after the shift, and so stands for the zero point.
    x_zero = scalar(x_zero, "x_zero_point") if x_zero else None
    w_zero = _per_feature(w_zero, w, 0, "w_zero_point") if w_zero else None
    image, filters = _factor(x, x_zero), _factor(w, w_zero)
    if group == 1 and _suits_dot_instructions(x_zero, filters):
        return convolution(_as_int32(x, x_zero), _as_int32(w, w_zero), window=window)
    return exact_convolution(image, filters, group, lambda x, w, n: convolution(x, w, window=window, group=n))


@operator("QLinearConv", since=10)
def qlinear_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    window: Window,
    group: int = 1,
) -> Tensor:
    total = integer_convolution(x, w, x_zero, w_zero, window=window, group=group)
    if bias:
        if bias.shape != w.shape[:1]:
            raise ModelError(f"a bias of shape {bias.shape} does not fit {w.shape[0]} features")
        total = total + along(bias, 1, total.rank)
    return _requantized(total, scalar(x_scale, "x_scale") * _per_feature(w_scale, total, 1, "w_scale"), y_scale, y_zero)


def _factor(x: Tensor, zero: Tensor | None) -> Factor:
    if not is_integer(x.dtype) or element(x.dtype).bits != 8:
        raise ModelError(f"it multiplies 8-bit integers, not {x.dtype} values")
    if zero and zero.dtype != x.dtype:
        raise ModelError(f"{x.dtype} values cannot have a zero point of type {zero.dtype}")
    return centred(x, zero)


def _suits_dot_instructions(left_zero: Tensor | None, right: Factor) -> bool:
    """Those are for known weights. The compiler finds the bytes again behind a product of int32."""
    return right.values.value is not None and (left_zero is None or same(left_zero.size, 1))


def _as_int32(x: Tensor, zero: Tensor | None) -> Tensor:
    return x.cast(INT32) if zero is None else x.cast(INT32) - zero.cast(INT32)


def _requantized(total: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """`total` steps of `scale`, as steps of `y_scale`."""
    return quantized(total.cast(FLOAT32) * (scale / scalar(y_scale, "y_scale").widen()), scalar(y_zero, "y_zero_point"))


def _per_row(values: Tensor, matrix: Tensor, name: str) -> Tensor:
    """A left operand's scale or zero point, shaped to broadcast: a vector has one value for each row."""
    return broadcastable(values.reshape((*values.shape, 1)) if values.rank == 1 else values, matrix.shape, name)


def _per_feature(values: Tensor, x: Tensor, axis: int, name: str) -> Tensor:
    return broadcastable(along(values, axis, x.rank), x.shape, name)

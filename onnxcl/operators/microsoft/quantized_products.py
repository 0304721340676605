"""Products of quantized values, fused with the scaling after them."""

from onnxcl.errors import ModelError, UnsupportedError
from onnxcl.graph.dtypes import FLOAT32, INT32
from onnxcl.graph.tensor import Tensor
from onnxcl.operators.checks import broadcastable, scalar
from onnxcl.operators.microsoft.schema import Bytes, Flag, Floats, Indices, biased, contrib, ranked
from onnxcl.operators.quantization import dynamic_quantize_linear, quantized
from onnxcl.operators.quantized_products import matmul_integer, qlinear_convolution
from onnxcl.operators.windows import Window


@contrib("MatMulIntegerToFloat")
def scaled_product(
    a: Bytes,
    b: Bytes,
    a_scale: Floats,
    b_scale: Floats,
    a_zero: Bytes | None = None,
    b_zero: Bytes | None = None,
    bias: Floats | None = None,
) -> Tensor:
    """Both scales broadcast against the product, as in the Mul that was fused, which may have had them in any order."""
    if not a.rank or not b.rank:
        raise ModelError(f"shapes {a.shape} and {b.shape} are not both vectors or matrices")
    if a_zero and a_zero.size != 1:
        raise UnsupportedError("several zero points for A have no lowering")
    total = matmul_integer(a, b, a_zero and a_zero.reshape(()), b_zero)
    scale = _spread(a_scale, total, "a_scale") * _spread(b_scale, total, "b_scale")
    return biased(total.cast(FLOAT32) * scale, bias).cast(a_scale.dtype)


@contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Floats, b: Bytes, b_scale: Floats, b_zero: Bytes | None = None, bias: Floats | None = None
) -> Tensor:
    steps, scale, zero = dynamic_quantize_linear(a.cast(FLOAT32))
    return scaled_product(steps, b, scale, b_scale, zero, b_zero, bias).cast(a.dtype)


@contrib("QGemm")
def quantized_gemm(
    a: Bytes,
    a_scale: Floats,
    a_zero: Bytes,
    b: Bytes,
    b_scale: Floats,
    b_zero: Bytes,
    c: Indices | None = None,
    y_scale: Floats | None = None,
    y_zero: Bytes | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = ranked(a, "A", 2), ranked(b, "B", 2)
    a, b = a.permute((1, 0)) if transA else a, b.permute((1, 0)) if transB else b
    total = matmul_integer(a, b, scalar(a_zero, "a_zero_point"), ranked(b_zero, "b_zero_point", 0, 1))
    if c:
        total = total + broadcastable(c, total.shape, "C").cast(INT32)
    b_scale = _spread(ranked(b_scale, "b_scale", 0, 1), total, "b_scale")
    scale = alpha * scalar(a_scale, "a_scale").cast(FLOAT32) * b_scale
    if y_scale and y_zero:
        ratio = scale / scalar(y_scale, "y_scale").cast(FLOAT32)
        return quantized(total.cast(FLOAT32) * ratio, scalar(y_zero, "y_zero_point"))
    if y_scale or y_zero:
        raise UnsupportedError("y_scale and y_zero_point have a lowering only together")
    return total.cast(FLOAT32) * scale


@contrib("QLinearConv")
def quantized_convolution(
    x: Bytes,
    x_scale: Floats,
    x_zero: Bytes,
    w: Bytes,
    w_scale: Floats,
    w_zero: Bytes,
    y_scale: Floats,
    y_zero: Bytes,
    bias: Indices | None = None,
    *,
    window: Window,
    channels_last: Flag = 0,
    group: int = 1,
) -> Tensor:
    """The weights keep ONNX's layout, whatever that of the image."""
    x = x.move_axis(-1, 1) if channels_last else x
    y = qlinear_convolution(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias, window=window, group=group)
    return y.move_axis(1, -1) if channels_last else y


def _spread(scale: Tensor, total: Tensor, name: str) -> Tensor:
    return (scale.reshape(()) if scale.size == 1 else broadcastable(scale, total.shape, name)).cast(FLOAT32)

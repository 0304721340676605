"""Activation functions. Those with several steps work in float32 on 16-bit floats, and none overflows on the way."""

import math

from onnxcl.errors import ModelError
from onnxcl.graph.dims import product
from onnxcl.graph.dtypes import FLOAT32, FLOAT64, is_float
from onnxcl.graph.primitives import Map, Reduce
from onnxcl.graph.tensor import Tensor, full, where
from onnxcl.operators.checks import broadcastable
from onnxcl.operators.reductions import position_of, positions
from onnxcl.operators.registry import operator


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return x.maximum(0)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x > 0, x, (alpha * x.widen()).cast(x.dtype))


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * broadcastable(slope, x.shape, "the slope"), x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x.widen() > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, (alpha * x.widen().minimum(0).map("expm1")).cast(x.dtype), x)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return (gamma * elu(x.widen(), alpha=alpha)).cast(x.dtype)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, (alpha * (x.widen().minimum(0) / alpha).map("expm1")).cast(x.dtype), x)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    wide = x.widen()
    if approximate == "none":
        gate = 0.5 + 0.5 * (wide * math.sqrt(0.5)).map("erf")
    elif approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel
        gate = sigmoid(math.sqrt(8 / math.pi) * wide * (1 + 0.044715 * wide * wide))
    else:
        raise ModelError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return (wide * gate).cast(x.dtype)


@operator("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return (1 / (1 + (-x.widen()).map("exp"))).cast(x.dtype)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x.widen() + beta).clip(0, 1).cast(x.dtype)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    wide = x.widen()
    return (wide * sigmoid(wide if alpha == 1 else alpha * wide)).cast(x.dtype)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return (x.widen() * hard_sigmoid(x.widen(), alpha=1 / 6)).cast(x.dtype)


@operator("SwiGLU")
def swiglu(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _gated(swish(gate.widen(), alpha=alpha), value)


@operator("GeGLU")
def geglu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    return _gated(gelu(gate.widen(), approximate=approximate), value)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    wide = x.widen()
    positive = wide > 0  # one condition for both terms, which gives the right gradient at 0
    return (where(positive, wide, 0) + where(positive, -wide, wide).map("exp").map("log1p")).cast(x.dtype)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return (x.widen() * softplus(x.widen()).map("tanh")).cast(x.dtype)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return (x.widen() / (1 + abs(x.widen()))).cast(x.dtype)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x.widen() if is_float(x.dtype) else x.cast(FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)
    # A whole bias moves an integer in its own type, which keeps all 64 bits.
    moved, step = (real, bias) if is_float(x.dtype) or bias % 1 else (x, int(bias))
    return where(real < -lambd, moved + step, where(real > lambd, moved - step, 0)).cast(x.dtype)


@operator("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return softmax_over(x, _softmax_axes(x, axis, opset))


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return log_softmax_over(x, _softmax_axes(x, axis, opset))


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = _softmax_axes(x, axis, opset)
    first, last = axes[0], axes[-1]
    if x.size == 0:
        return x
    rows = x.reshape((*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))
    return positions(rows, first).equal(position_of("max", rows, first)).cast(x.dtype).reshape(x.shape)


@operator("Dropout")
def dropout_before_training(x: Tensor, *, ratio: float = 0.5, opset: int) -> list[Tensor]:
    """These versions have no training mode, so nothing is dropped at any `ratio`."""
    return [x, full(x.shape, 1, bool if opset >= 10 else x.dtype)]


def softmax_over(x: Tensor, axes: list[int]) -> Tensor:
    powers = _below_peak(x, axes).map("exp")
    return (powers / powers.sum(axes, keepdims=True)).cast(x.dtype)


def log_softmax_over(x: Tensor, axes: list[int]) -> Tensor:
    shifted = _below_peak(x, axes)
    return (shifted - _log_sum_exp(shifted, axes)).cast(x.dtype)


@operator("Log")
def log(x: Tensor) -> Tensor:
    """Exports often spell out log-softmax and log-sum-exp. They get the accuracy of the operators."""
    if isinstance(x.op, Reduce) and x.op.function == "add" and x.inputs[0].op == Map("exp"):
        (shifted,) = x.inputs[0].inputs
        if shifted.op == Map("sub"):
            values, peak = shifted.inputs
            if peak.op == Reduce("max", x.op.axes) and peak.inputs[0] is values:
                return _log_sum_exp(shifted.widen(), list(x.op.axes)).cast(x.dtype)
    return x.map("log")


def _log_sum_exp(shifted: Tensor, axes: list[int]) -> Tensor:
    """Each peak adds exactly 1 to the sum. Counting them apart keeps a rest that is too small to register beside 1."""
    peaks = shifted.equal(0).cast(shifted.dtype)
    rest = (shifted.map("exp") - peaks).sum(axes, keepdims=True) + (peaks.sum(axes, keepdims=True) - 1)
    return rest.map("log1p")


def _below_peak(x: Tensor, axes: list[int]) -> Tensor:
    return x.widen() - x.widen().max(axes, keepdims=True)


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> list[int]:
    """Before opset 13 the input counts as a matrix whose rows start at `axis`."""
    if opset >= 13:
        return [x.axis(-1 if axis is None else axis)]
    return list(range(x.axis(1 if axis is None else axis), x.rank))


def _gated(gate: Tensor, value: Tensor) -> Tensor:
    if gate.shape != value.shape:
        raise ModelError(f"the gate and the value must have one shape, not {gate.shape} and {value.shape}")
    return (gate * value.widen()).cast(value.dtype)

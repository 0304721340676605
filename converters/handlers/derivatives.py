"""The operations that a GradientTape inside a function leaves for elementwise functions."""

from onnxcl.converters.handlers.arithmetic import multiply_or_zero, zero_or_divide
from onnxcl.converters.handlers.values import Value, translates

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@translates("ReluGrad")
def relu(gradient: Value, x: Value) -> Value:
    return gradient * (x > 0).cast(x.dtype)


@translates("Relu6Grad")
def relu6(gradient: Value, x: Value) -> Value:
    return gradient * ((x > 0) & (x < 6)).cast(x.dtype)


@translates("LeakyReluGrad")
def leaky_relu(gradient: Value, x: Value, *, alpha: float = 0.2) -> Value:
    return (x > 0).where(gradient, gradient * alpha)


@translates("EluGrad")
def elu(gradient: Value, y: Value) -> Value:
    return (y < 0).where(gradient * (y + 1), gradient)


@translates("SeluGrad")
def selu(gradient: Value, y: Value) -> Value:
    return gradient * (y >= 0).where(y.constant(_SELU_SCALE, y.dtype), y + _SELU_SCALE * _SELU_ALPHA)


@translates("SoftplusGrad")
def softplus(gradient: Value, x: Value) -> Value:
    return gradient / ((-x).apply("Exp") + 1)


@translates("SoftsignGrad")
def softsign(gradient: Value, x: Value) -> Value:
    divisor = abs(x) + 1
    return gradient / (divisor * divisor)


@translates("SigmoidGrad")
def sigmoid(y: Value, gradient: Value) -> Value:
    return gradient * y * (1 - y)


@translates("TanhGrad")
def tanh(y: Value, gradient: Value) -> Value:
    return gradient * (1 - y * y)


@translates("SqrtGrad")
def sqrt(y: Value, gradient: Value) -> Value:
    return zero_or_divide(gradient * 0.5, y)


@translates("RsqrtGrad")
def rsqrt(y: Value, gradient: Value) -> Value:
    return (~gradient.equal(0)).where(gradient * y * -0.5 * (y * y), 0)


@translates("ReciprocalGrad", "InvGrad")
def reciprocal(y: Value, gradient: Value) -> Value:
    return multiply_or_zero(-y * y, gradient)

"""Activations, other functions of one element, and their gradients"""

import tensorflow as tf

from tests.converters.sweep.rows import Data, Param, Row

ANY = (Data("a b"), Data(""))
PAIR = dict(x=(*ANY, Data("a 1")), y=(*ANY, Data("b")))
M = Data("a b")
SLOPES = (0.2, 0.0, 1.5, -0.5)


def slopes_of_product(x, y):
    with tf.GradientTape() as tape:
        tape.watch([x, y])
        product = x * y
    return tape.gradient(product, [x, y])


ROWS = [
    Row("Sqrt Rsqrt Exp Expm1 Log Log1p Sigmoid", x=ANY),
    Row("Erf Erfc", x=ANY, types="float32 float16 bfloat16"),
    Row(
        "Erf Erfc",
        label="of float64",
        x=Data(without="special"),
        types="float64",
        note="Infinity gives the limit, where TensorFlow sometimes gives NaN.",
    ),
    Row("Erfc", label="in the tail", call=lambda x: tf.math.log(tf.math.erfc(x)), x=Data(low=1, high=9)),
    Row("Erfc", label="in GELU", call=lambda x: tf.nn.gelu(x), x=ANY, types="float32 float16 bfloat16"),
    Row("Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh", x=ANY),
    Row("Atan2 Xlogy Xlog1py", **PAIR),
    Row("Relu Relu6 Softplus Softsign", features=ANY),
    Row(
        "Elu Selu",
        features=(Data("a b", without="tiny"), Data("", without="tiny")),
        note="A tiny negative number keeps its digits, where TensorFlow's exp(x) - 1 rounds it to 0.",
    ),
    Row("LeakyRelu", features=ANY, alpha=SLOPES),
    Row("ReluGrad Relu6Grad SoftplusGrad SoftsignGrad", gradients=M, features=M),
    Row("LeakyReluGrad", gradients=M, features=M, alpha=SLOPES),
    Row("EluGrad SeluGrad", gradients=M, outputs=M),
    Row("SigmoidGrad TanhGrad SqrtGrad RsqrtGrad ReciprocalGrad InvGrad", y=M, dy=M),
    Row("BroadcastGradientArgs", s0=Param([2, 1, 3], [1, 1, 3], [1], []), s1=Param([4, 1], [1, 1, 3], [1, 3], [3], [])),
    Row("Mul", label="under a tape", call=slopes_of_product, **PAIR),
]

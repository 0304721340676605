"""TensorFlow Lite's own operations."""

import math

from onnxcl.converters.handlers.values import Value, translates


@translates("TFL_GELU")
def gelu(x: Value, *, approximate: int = 0) -> Value:
    if approximate:
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("Erf") + 1)

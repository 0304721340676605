"""Adding a bias to each channel, and its gradient."""

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("BiasAdd", "BiasAddV1")
def bias_add(x: Value, bias: Value, *, data_format: str = "NHWC") -> Value:
    if data_format == "NCHW":
        bias = bias.reshape(-1 if bias.known is not None else bias.sizes(), *[1] * (x.rank - 2))
    return x + bias


@translates("BiasAddGrad")
def bias_add_grad(gradient: Value, *, data_format: str = "NHWC") -> Value:
    channels = 1 if data_format == "NCHW" else gradient.rank - 1
    is_short_integer = gradient.is_integer and gradient.dtype.itemsize < 4  # which ONNX cannot sum
    wide = gradient.cast(np.int32) if is_short_integer else gradient.widened()
    axes = [axis for axis in range(gradient.rank) if axis != channels]
    return wide.apply("ReduceSum", axes, keepdims=0).cast(gradient.dtype)

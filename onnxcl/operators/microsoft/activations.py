"""GELU and its relatives, fused with the bias before them."""

from onnxcl.errors import ModelError
from onnxcl.graph.tensor import Tensor
from onnxcl.operators import activations as standard
from onnxcl.operators.checks import shaped
from onnxcl.operators.microsoft.schema import Floats, biased, contrib, ranked


@contrib("Gelu")
def gelu(x: Floats) -> Tensor:
    return standard.gelu(x)


@contrib("BiasGelu")
def bias_gelu(x: Floats, bias: Floats) -> Tensor:
    return standard.gelu(biased(x, bias)).cast(x.dtype)


@contrib("FastGelu")
def fast_gelu(x: Floats, bias: Floats | None = None) -> Tensor:
    return standard.gelu(biased(x, bias), approximate="tanh").cast(x.dtype)


@contrib("QuickGelu")
def quick_gelu(x: Floats, *, alpha: float = 1.702) -> Tensor:
    return standard.swish(x, alpha=alpha)


@contrib("BiasSplitGelu")
def bias_split_gelu(x: Floats, bias: Floats) -> Tensor:
    width = ranked(x, "the input", 3).shape[2]
    if width % 2:
        raise ModelError(f"{width} channels do not split into halves")
    total, half = biased(x, bias), width // 2
    return standard.geglu(total.slice(2, half, half), total.slice(2, 0, half)).cast(x.dtype)


@contrib("BiasAdd")
def bias_add(x: Floats, bias: Floats, skip: Floats) -> Tensor:
    return (biased(ranked(x, "the input", 3), bias) + shaped(skip, x.shape, "skip").widen()).cast(x.dtype)

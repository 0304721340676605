"""Activation functions."""

from __future__ import annotations

from onnxcl.graph.tensor import Tensor
from onnxcl.operators.registry import operator


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return x.maximum(0)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clip(0, 1)

"""ONNX import. Importing this package registers every lowering."""

from onnxcl.operators import (
    activations,
    arithmetic,
    attention,
    convolution,
    creation,
    einsum,
    indexing,
    linear,
    losses,
    normalization,
    pooling,
    quantization,
    reductions,
    resize,
    sampling,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "convolution",
    "creation",
    "einsum",
    "indexing",
    "linear",
    "losses",
    "normalization",
    "pooling",
    "quantization",
    "reductions",
    "resize",
    "sampling",
    "shapes",
]

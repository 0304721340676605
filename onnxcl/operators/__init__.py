"""ONNX import. Importing this package registers every lowering."""

from onnxcl.operators import (
    activations,
    arithmetic,
    convolution,
    creation,
    einsum,
    indexing,
    linear,
    normalization,
    pooling,
    reductions,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolution",
    "creation",
    "einsum",
    "indexing",
    "linear",
    "normalization",
    "pooling",
    "reductions",
    "shapes",
]

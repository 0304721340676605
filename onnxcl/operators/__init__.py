"""ONNX import. Importing this package registers every lowering."""

from onnxcl.operators import activations, convolution, creation, indexing, pooling, shapes

__all__ = ["activations", "convolution", "creation", "indexing", "pooling", "shapes"]

"""ONNX import. Importing this package registers every lowering."""

from onnxcl.operators import activations

__all__ = ["activations"]

"""TensorFlow and Keras to ONNX. Importing this package does not import TensorFlow; converting does."""

from onnxcl.converters.api import convert
from onnxcl.converters.formats import needs_conversion

__all__ = ["convert", "needs_conversion"]

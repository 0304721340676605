"""TensorFlow and Keras to ONNX. Importing this package does not import TensorFlow; converting does."""

from onnxcl.converters.api import convert
from onnxcl.converters.cache import cached_export
from onnxcl.converters.formats import needs_conversion

__all__ = ["cached_export", "convert", "needs_conversion"]

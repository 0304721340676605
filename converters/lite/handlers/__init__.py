"""Translations of the TensorFlow Lite operators that tf2onnx lacks or gets wrong. Importing them registers them."""

from onnxcl.converters.handlers import HANDLERS
from onnxcl.converters.lite.handlers import detection, loops, mediapipe, quantization, recurrent, simple  # noqa: F401

__all__ = ["HANDLERS"]

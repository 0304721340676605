"""ONNX files as something to train."""

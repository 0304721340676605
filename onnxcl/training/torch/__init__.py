"""What PyTorch's exporters leave in an ONNX file."""

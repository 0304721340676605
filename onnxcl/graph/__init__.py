"""The primitive graph that every ONNX operator is lowered to."""

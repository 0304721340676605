"""onnxcl inside other systems."""

"""onnxcl in place of onnxruntime's sessions."""

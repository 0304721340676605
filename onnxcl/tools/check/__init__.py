"""Cross-checking a model against onnxruntime."""

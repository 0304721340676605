"""Reading, validating and inlining ONNX, and lowering it a stage at a time."""

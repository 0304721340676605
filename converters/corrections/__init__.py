"""Corrections to tf2onnx: which operations it may translate, and how it infers shapes, rewrites and optimises."""

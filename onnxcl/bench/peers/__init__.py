"""The runtimes that onnxcl is measured against."""

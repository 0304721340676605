"""Measuring onnxcl beside other runtimes, in one run."""

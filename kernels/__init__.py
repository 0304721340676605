"""OpenCL C templates, rendered by `onnxcl.codegen`."""

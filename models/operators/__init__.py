"""Each ONNX operator as a model of its own, in its everyday forms and at two sizes."""

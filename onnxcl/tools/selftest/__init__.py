"""`onnxcl devices --test`: small models that reach every kind of kernel, checked against onnxruntime."""

"""Every operation that onnxcl converts, against TensorFlow itself.

`table/` says what each operation takes, `cases.py` draws seeded cases from it, and `verdicts.py` converts and runs
them. `python -m tests.converters.sweep NAME` tries a few operations.

The judges are TensorFlow's own kernels, so set `TF_ENABLE_ONEDNN_OPTS=0`. On some CPUs it prefers oneDNN's, which
differ at the edges: a convolution of an empty batch, for one, has the shape of its input.
"""

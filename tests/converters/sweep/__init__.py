"""Every operation that onnxcl converts, against TensorFlow itself.

`table/` says what each operation takes, `cases.py` draws seeded cases from it, and `verdicts.py` converts and runs
them. `python -m tests.converters.sweep NAME` tries a few operations.
"""

"""Numbers turned into categories, and categories into vectors."""

from collections.abc import Sequence

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("Bucketize")
def bucketize(x: Value, *, boundaries: Sequence[float] = ()) -> Value:
    """How many boundaries a value is not below, which puts NaN in the last bucket."""
    x = x if x.dtype == np.float64 else x.cast(np.float32)
    below = x.apply("Unsqueeze", [-1]) < x.constant(boundaries, x.dtype)
    return below.apply("Not").cast(np.int32).apply("ReduceSum", [-1], keepdims=0)


@translates("OneHot")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    """A negative index is all `off` in TensorFlow, whereas ONNX's OneHot counts it from the end."""
    classes = depth.cast(np.int64).count_up()
    if axis != -1 and axis < indices.rank:
        classes = classes.apply("Unsqueeze", list(range(1, indices.rank - axis + 1)))
    return indices.cast(np.int64).apply("Unsqueeze", [axis]).apply("Equal", classes).where(on, off)

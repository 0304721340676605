"""Writing to the places that indices name."""

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("ScatterNd")
def scatter(indices: Value, updates: Value, shape: Value) -> Value:
    """Repeated indices add up, as in a confusion matrix."""
    zeros = updates.constant(0, updates.dtype).apply("Expand", shape.cast(np.int64))
    return zeros.apply("ScatterND", indices.cast(np.int64), updates, reduction="add")

"""Reductions over segments."""

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("UnsortedSegmentSum")
def segment_sum(data: Value, segments: Value, count: Value) -> Value:
    """No size depends on data, unlike in tf2onnx's. Negative segments go to a spare row at the start."""
    rows = count.cast(np.int64).reshape(1) + 1
    zeros = data.constant(0, data.dtype).apply("Expand", data.vector(rows, data.sizes(segments.rank)))
    places = (segments.cast(np.int64) + 1).apply("Max", 0).apply("Unsqueeze", [-1])
    return zeros.apply("ScatterND", places, data, reduction="add").part(1, rows)

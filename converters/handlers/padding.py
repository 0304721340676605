"""Padding with a value, or with a tensor's mirror image."""

import numpy as np

from onnxcl.converters.handlers.values import Value, translates


@translates("Pad", "PadV2", "MirrorPad")
def pad(x: Value, paddings: Value, *fill: Value, mode: str = "CONSTANT") -> Value:
    if paddings.has_rank and paddings.shape == [0, 2]:  # of a scalar
        return x
    paddings = paddings.cast(np.int64)
    known = paddings.known
    if mode == "SYMMETRIC" and (known is None or known.max() > 1):
        return _mirrored_with_edge(x, paddings)
    pads = paddings.transpose(1, 0).reshape(-1) if known is None else x.constant(known.T.reshape(-1))
    return x.apply("Pad", pads, *fill, mode="edge" if mode == "SYMMETRIC" else mode.lower())


def _mirrored_with_edge(x: Value, paddings: Value) -> Value:
    """ONNX's mirror does not repeat the element at the edge."""
    pads, known = paddings.reshape(-1), paddings.known
    for axis in range(x.rank) if known is None else np.flatnonzero(known.any(1)).tolist():
        length = x.size(axis)
        before, after = pads.entry(2 * axis), pads.entry(2 * axis + 1)
        places = (before + length + after).count_up() - before
        x = x.apply("Gather", places.apply("Max", -1 - places).apply("Min", length * 2 - 1 - places), axis=axis)
    return x

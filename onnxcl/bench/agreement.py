"""Whether a contestant computed the right answer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxcl.deviation import deviation


def relative_error(actual: Any, expected: Any) -> float:
    """The largest error over the largest value, in the worst output. Infinite if shapes, NaNs or integers differ."""
    if isinstance(expected, Mapping):
        is_alike = isinstance(actual, Mapping) and actual.keys() == expected.keys()
        return relative_error([actual[key] for key in expected], list(expected.values())) if is_alike else math.inf
    if isinstance(expected, list | tuple):
        if not isinstance(actual, Sequence) or len(actual) != len(expected):
            return math.inf
        return max(map(relative_error, actual, expected), default=0.0)
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "biuOSU":
        return 0.0 if np.array_equal(actual, expected) else math.inf
    found = deviation(actual, expected)
    return found.gap / (found.largest or 1) if found else math.inf

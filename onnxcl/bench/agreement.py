"""Whether a contestant computed the right answer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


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
    if actual.dtype == expected.dtype == np.float32 and expected.size:  # which may be hundreds of megabytes
        with np.errstate(all="ignore"):
            worst, largest = (float(np.abs([x.min(), x.max()]).max()) for x in (actual - expected, expected))
        if math.isfinite(worst):
            return worst / (largest or 1)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.isfinite(actual[finite]).all() or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error = np.abs(actual[finite] - expected[finite]).max(initial=0)
    return float(error / (np.abs(expected[finite]).max(initial=0) or 1))

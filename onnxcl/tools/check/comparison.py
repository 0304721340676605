"""Measuring one result against the expected one."""

import math
from typing import Any, NamedTuple

import numpy as np

from onnxcl.deviation import deviation
from onnxcl.graph.dtypes import Data
from onnxcl.tools.check.tolerance import Tolerance

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # devices may flush what is below it to zero


class Difference(NamedTuple):
    error: float  # the largest error over the largest value; infinite when there is nothing to subtract
    problem: str | None = None  # None when the two agree


def compare(actual: Any, expected: Any, tolerance: Tolerance) -> Difference:
    """Compares tensors, and the sequences, maps and optionals of them that ONNX has."""
    if isinstance(actual, list) and isinstance(expected, list):
        if len(actual) != len(expected):
            return Difference(math.inf, f"has {len(actual)} items instead of {len(expected)}")
        parts = [compare(ours, theirs, tolerance) for ours, theirs in zip(actual, expected, strict=True)]
        problem = next((f"item {n} {part.problem}" for n, part in enumerate(parts) if part.problem), None)
        return Difference(max((part.error for part in parts), default=0.0), problem)
    if isinstance(actual, dict) and isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return Difference(math.inf, "has other keys")
        return compare(np.array([actual[key] for key in expected]), np.array(list(expected.values())), tolerance)
    if isinstance(actual, np.ndarray | np.generic) and isinstance(expected, np.ndarray | np.generic):
        return _compare_tensors(np.asarray(actual), np.asarray(expected), tolerance)
    if actual is None and expected is None:
        return Difference(0.0)
    return Difference(math.inf, f"is a {type(actual).__name__} instead of a {type(expected).__name__}")


def _compare_tensors(actual: Data, expected: Data, tolerance: Tolerance) -> Difference:
    if actual.shape != expected.shape:
        return Difference(math.inf, f"has shape {actual.shape} instead of {expected.shape}")
    actual, expected = actual.ravel(), expected.ravel()
    if actual.dtype.kind in "OU" and expected.dtype.kind in "OU":
        return _exactly(actual, expected, math.inf)
    if actual.dtype != expected.dtype:
        return Difference(math.inf, f"has type {actual.dtype} instead of {expected.dtype}")
    if (found := deviation(actual, expected)) is None:
        return Difference(math.inf, "has NaN or infinity in other places")
    gap, largest = found
    is_quantised_result = tolerance.is_quantised and expected.dtype.kind in "iu" and expected.itemsize <= 2
    if expected.dtype.kind in "biu" and not is_quantised_result:
        # A double cannot tell large integers apart, but those that differ do so by at least one.
        return _exactly(actual, expected, max(gap, 1) / largest if largest else math.inf)
    if gap == 0 or (gap < _SMALLEST_NORMAL and expected.dtype != np.float64):
        return Difference(0.0)
    error = gap / largest if largest else math.inf
    return Difference(error, None if error <= tolerance.value else str(found))


def _exactly(actual: Data, expected: Data, error: float) -> Difference:
    wrong = np.count_nonzero(actual != expected)
    return Difference(error, f"differs in {wrong} of {expected.size} values") if wrong else Difference(0.0)

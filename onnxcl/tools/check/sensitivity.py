"""How far rounding alone moves a result: the same nodes are run again with their last bits rounded in other ways."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from onnxcl.tools.check.comparison import compare
from onnxcl.tools.check.tolerance import Tolerance

# Opposites in pairs, so that a value on the edge of a step crosses it in one of them.
ROUNDINGS = ("towards zero", "away from zero", "to even", "to odd")
_DROPPED_BITS = {"float16": 1, "float32": 4, "float64": 4}  # a few more than two right kernels disagree in
_MARGIN = 3  # since a spread is the worst of only a few runs


class Spread(NamedTuple):
    """Errors over the largest value. With the mean, one flipped value cannot excuse a result that is all wrong."""

    worst: float = 0.0
    mean: float = 0.0
    resized: int = 0  # by which the number of values changes, as it does behind a threshold

    def covers(self, actual: Any, expected: Any) -> bool:
        found = _difference(actual, expected)
        return found is not None and all(x <= _MARGIN * limit for x, limit in zip(found, self, strict=True))


def spread_of(results: Iterable[Any], expected: Any) -> Spread:
    found = [x for result in results if (x := _difference(result, expected)) is not None]
    return Spread(*map(max, zip(*found, strict=True)))


def _difference(result: Any, expected: Any) -> Spread | None:
    """How far one result is off, or None where that has no measure, as for a NaN in place of a number."""
    if isinstance(result, np.ndarray) and isinstance(expected, np.ndarray) and result.size != expected.size:
        return Spread(resized=abs(result.size - expected.size))
    error = compare(result, expected, Tolerance(math.inf, "")).error
    if not math.isfinite(error):
        return None
    return Spread(error, error * _mean_over_worst(result, expected)) if error else Spread()


def _mean_over_worst(result: Any, expected: Any) -> float:
    if not isinstance(expected, np.ndarray):
        return 1.0
    wide = np.result_type(np.float32, expected.dtype)
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(result.astype(wide) - expected.astype(wide)))  # equal infinities give NaN
    return float(gaps.mean(dtype=np.float64) / gaps.max()) if gaps.any() else 1.0


def rounded(value: Any, rounding: str) -> Any:
    """Floats with fewer bits. Round numbers and copies of rounded ones stay as they are, so equal values stay equal."""
    if not isinstance(value, np.ndarray) or value.dtype.name not in _DROPPED_BITS:
        return value
    bits = value.view(f"u{value.itemsize}")
    step = bits.dtype.type(2 ** _DROPPED_BITS[value.dtype.name])
    lower = bits - bits % step  # the neighbour towards zero
    is_odd = lower // step % 2 == 1
    goes_up = {"towards zero": False, "away from zero": True, "to even": is_odd, "to odd": ~is_odd}[rounding]
    result = np.where(goes_up & (lower != bits), np.add(lower, step), lower).view(value.dtype)
    return np.where(np.isfinite(value) & np.isfinite(result), result, value)

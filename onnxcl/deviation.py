"""The measure of error that checks, exports and benchmarks share. Each has its own idea of how much is too much."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Deviation(NamedTuple):
    gap: float  # the largest error
    largest: float  # the largest finite value that was expected

    def __str__(self) -> str:
        return f"is off by {self.gap:.3g} where the largest value is {self.largest:.3g}"


def deviation(actual: NDArray[Any], expected: NDArray[Any]) -> Deviation | None:
    """How far two arrays of one shape differ. None if they have NaN or infinity in different places."""
    if actual.dtype == expected.dtype == np.float32 and expected.size:  # spares wide copies of large arrays
        with np.errstate(all="ignore"):
            gap, largest = (float(np.abs([x.min(), x.max()]).max()) for x in (actual - expected, expected))
        if math.isfinite(gap):
            return Deviation(gap, largest)
    wide = np.complex128 if "c" in (actual.dtype.kind, expected.dtype.kind) else np.float64
    ours, theirs = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return None
    ours, theirs = ours[finite], theirs[finite]
    return Deviation(float(np.abs(ours - theirs).max(initial=0)), float(np.abs(theirs).max(initial=0)))

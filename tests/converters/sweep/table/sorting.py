"""Sorting, searching and counting"""

import numpy as np
import tensorflow as tf

from tests.converters.sweep import values
from tests.converters.sweep.rows import Data, Index, Param, Row

NAN_LAST = "A NaN counts as the greatest value, whereas TensorFlow gives it no defined place."
ONE_ZERO = "0 and -0 are one value, whereas TensorFlow tells them apart in 16-bit floats."


def drawn(s, shape):
    return values.draw(s.rng, s.kind, shape, np.dtype(tf.as_dtype(s.T).as_numpy_dtype))


def without_nan(s, shape):
    x = drawn(s, shape)
    return np.where(x == x, x, np.zeros_like(x))


def distinguishable(s, shape):
    x = drawn(s, shape)
    return np.where(x == 0, np.zeros_like(x), x) if x.itemsize == 2 else x


def sorted_rows(s, shape):
    return np.sort(without_nan(s, shape))


def in_order(results, s):
    """Without `sorted`, TensorFlow promises no order, nor which of equal values it takes."""
    return results if s.sorted else tf.math.top_k(results[0], tf.shape(results[0])[-1])[0]


RANKED = tuple(Data(shape, values=without_nan) for shape in ("a m", "m", "a b m"))
BINS = (Index("n", 6), Index("a n", 6))
WEIGHTS = (Data("0"), Data("n"), Data("a n"))

ROWS = [
    Row("TopKV2", input=RANKED, k=Param(2, 1, 0, 3), sizes={"m": (3, 14)}, result=in_order, note=NAN_LAST),
    Row("NthElement", input=RANKED, n=Param(1, 0, 2), sizes={"m": (3, 14)}, note=NAN_LAST),
    Row("Unique UniqueWithCounts", x=Data("n", values=distinguishable), sizes={"n": (1, 12)}, note=ONE_ZERO),
    Row(
        "UniqueV2 UniqueWithCountsV2",
        x=tuple(Data(shape, values=distinguishable) for shape in ("n b", "n", "n 1 b")),
        note=ONE_ZERO,
        axis=Param([0], [-1], []),
        sizes={"n": (1, 12), "b": (1, 2)},
    ),
    Row(
        "LowerBound UpperBound",
        sorted_inputs=(Data("a n", values=sorted_rows), Data("a 131", values=sorted_rows), Data("a n")),
        values=Data("a b"),
        sizes={"n": (1, 9)},
    ),
    Row("Bucketize", input=(Data("a b"), Data("")), boundaries=([-1, 0, 0, 0.5, 2], [], [1e-9, 1717986944])),
    Row(
        "OneHot",
        indices=(Index("a b", 6, low=-2), Index("a", 6, low=-2), Index("", 3)),
        depth=Param(4, 1, 0),
        on_value=Data(""),
        off_value=Data(""),
        axis=(-1, 0, 1, 2),
    ),
    Row("Bincount", arr=BINS, size=Param(4, 9, 0), weights=WEIGHTS, sizes={"n": (1, 12)}),
    Row("DenseBincount", input=BINS, size=Param(4, 9, 0), weights=WEIGHTS, sizes={"n": (1, 12)}),
    Row(
        "HistogramFixedWidth",
        values=(Data("a b", values=without_nan), Data("", values=without_nan)),
        value_range=Param([0, 5], [1, 2], [0, 100]),
        nbins=Param(5, 10, 1, 3),
        note="It computes in float64, so a device without that type leaves it to the CPU.",
    ),
]

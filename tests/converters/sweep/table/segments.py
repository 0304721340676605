"""Segments"""

import tensorflow as tf

from tests.converters.sweep.rows import Data, Index, Param, Row

DATA = (Data("n b"), Data("n"), Data("n b c"))
LONG = {"n": (1, 9)}
SORTED = Index("n", 6, sort=True)
PICKED = {
    "data": (Data("a b"), Data("a"), Data("a b c")),
    "indices": Index("n", "a"),
    "segment_ids": SORTED,
    "sizes": LONG,
}
UNSORTED = {
    "data": DATA,
    "segment_ids": (Index("n", 4, low=-2), Index("n b", 4, low=-2), Index("", 4)),
    "num_segments": Param(4, 7),
    "sizes": LONG,
}
SECOND_VERSIONS = [f"Segment{name}V2" for name in ("Sum", "Prod", "Max", "Min")]


def limits_apart(x, s):
    """An empty segment holds its type's limit, beside which any error would seem small."""
    if not x.dtype.is_floating:
        return x
    is_limit = tf.abs(x) == x.dtype.max
    return tf.where(is_limit, tf.sign(x), x), is_limit


@tf.function(jit_compile=True, autograph=False)
def second_versions(**arguments):
    """Only XLA runs them."""
    return [getattr(tf.raw_ops, name)(**arguments) for name in SECOND_VERSIONS]


ROWS = [
    Row("SegmentSum SegmentProd SegmentMean SegmentMax SegmentMin", data=DATA, segment_ids=SORTED, sizes=LONG),
    Row("UnsortedSegmentSum UnsortedSegmentProd", **UNSORTED),
    Row("UnsortedSegmentMax UnsortedSegmentMin", **UNSORTED, result=limits_apart),
    Row(
        " ".join(SECOND_VERSIONS),
        call=second_versions,
        data=Data("n b", without="special"),
        segment_ids=SORTED,
        num_segments=Param(6, 4),
        note="A NaN spreads to its segment's extreme, whereas XLA skips it.",
        sizes=LONG,
        types="float32 int32",
    ),
    Row("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", **PICKED, empty="nbc"),
    Row(
        "SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments",
        **PICKED,
        num_segments=Param(6, 8),
        empty="nbc",
    ),
]

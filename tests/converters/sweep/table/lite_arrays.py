"""TensorFlow Lite: shapes, indexing and control flow"""

from functools import partial

import numpy as np
import tensorflow as tf

from tests.converters.sweep.lite import ALL_TYPES, LiteRow, weights
from tests.converters.sweep.rows import Data, Index, Param

Moving = partial(LiteRow, types=ALL_TYPES)
CUBE = Data("a b c")
FLAGS = (False, True)
INDEX_TYPES = dict(I=("int32", "int64"))
PADDINGS = Param([[0, 0], [1, 2], [0, 1]], [[1, 0], [0, 0], [2, 2]], dtype="I")
DIAGONAL_TYPES = "float32 qint8 quint8 int32 int64"  # the interpreter takes most others for floats
LARGE = dict.fromkeys("abc", (3, 5))


def fill_array(x, start, limit, is_read):
    """It may begin after the first row, end early or at once, and read what it has written."""

    def turn(i, state, array):
        state = state * 1.5 + (array.read(0) if is_read else 1)
        return i + 1, state, array.write(i, state)

    array = tf.TensorArray(tf.float32, 5, element_shape=x.shape, clear_after_read=False)
    if is_read:
        array = array.write(0, x)
    return tf.while_loop(lambda i, y, _: (i < 5) & (tf.reduce_max(y) < limit), turn, (start, x, array))[2].stack()


def grow(x):
    def is_short(y):
        return (tf.reduce_sum(tf.abs(y)) < 30) & (tf.shape(y)[0] < 50)

    return tf.while_loop(is_short, lambda y: [tf.concat([y, y + 1], 0)], [x], [tf.TensorShape([None, 3])])


def nest(x):
    def turn(i, y):
        return i + 1, tf.cond(y[0, 0] > 0, lambda: y - 2, lambda: tf.while_loop(lambda j, _: j < i, add, (0, y))[1])

    def add(j, y):
        return j + 1, y + x

    return tf.while_loop(lambda i, _: i < 3, turn, (0, x))[1]


def spectrum(x, length):
    z = tf.signal.rfft(x, length) if len(length) == 1 else tf.signal.rfft2d(x, length)
    return tf.math.real(z), tf.math.imag(z), tf.abs(z)


ROWS = [
    Moving("RESHAPE", x=Data("a 2 3"), shape=Param([-1, 3], [-1], [3, -1, 2], [6, -1]), empty=""),
    Moving("RESHAPE", label="by option", x=Data("a 6"), new_shape=([-1, 2], [-1]), empty=""),
    Moving("SQUEEZE", x=Data("1 2 1 3"), squeeze_dims=([], [0], [-2, 0])),
    Moving("EXPAND_DIMS", x=CUBE, axis=Param(0, -1, [2])),
    Moving("SHAPE", x=(CUBE, Data("a")), out_type=("int32", "int64"), gives="out_type"),
    Moving("RANK", x=(CUBE, Data("")), gives="int32"),
    Moving("TRANSPOSE", x=CUBE, order=Param([2, 0, 1], [0, 1, 2], [0, -1, 1])),
    Moving("CONCATENATION", parts=([Data("a b"), Data("a c")], [Data("a b")] * 3), axis=(1, -1)),
    Moving("PACK", parts=([Data("a b")] * 2, [Data("a")] * 2), values_count=2, axis=(0, 1, -1)),
    Moving("UNPACK", x=Data("2 a 2"), num=2, axis=(0, -1), gives="T T"),
    Moving("SPLIT", axis=Param(0, -1, constant=True), x=Data("4 a 6"), num_splits=2, gives="T T"),
    Moving("SPLIT_V", x=Data("5 a 5"), lengths=Param([2, 3], [-1, 1]), axis=Param(0, -1), num_splits=2, gives="T T"),
    Moving(
        "SLICE",
        x=CUBE,
        begin=Param([0, 1, 0], [1, 0, 1], dtype="I"),
        size=Param([-1, 1, 2], [2, -1, -1], dtype="I"),
        sizes=LARGE,
        vary=INDEX_TYPES,
        empty="",
    ),
    Moving(
        "STRIDED_SLICE",
        x=CUBE,
        begin=Param([0, 1, 0], [-1, 0, 2], [1, -2, 1]),
        end=Param([2, 9, -1], [0, 3, -9], [3, 2, 1]),
        strides=Param([1, 1, 1], [1, 2, -1], [2, -1, 1], constant=True),
        begin_mask=(0, 2, 5),
        end_mask=(0, 4, 3),
        shrink_axis_mask=(0, 1),
        sizes=LARGE,
        empty="",
    ),
    Moving(
        "STRIDED_SLICE",
        label="by lengths",
        x=CUBE,
        begin=Param([0, 1, 0], [-2, 0, -2], [1, -9, 1]),
        lengths=Param([1, 2, 2], [2, 1, 1]),
        strides=Param([1, 1, 1], [1, 2, 3], [1, -1, 1], constant=True),
        begin_mask=(0, 6),
        shrink_axis_mask=(0, 1),
        offset=True,
        sizes=LARGE,
        types="float32",
        empty="",
        refused={"a negative stride with `offset`": lambda form: min(form.strides) < 0},
    ),
    Moving(
        "STRIDED_SLICE",
        label="with new axes",
        x=CUBE,
        begin=Param([0, 0, 1]),
        end=Param([0, 0, 3]),
        strides=Param([1, 1, 1], constant=True),
        ellipsis_mask=(1, 0),
        new_axis_mask=(2, 0),
        end_mask=3,
        sizes=LARGE,
        types="float32",
        empty="",
    ),
    Moving("PAD", x=CUBE, paddings=PADDINGS, vary=INDEX_TYPES),
    Moving("PADV2", x=CUBE, paddings=PADDINGS, value=Data(""), vary=INDEX_TYPES),
    Moving(
        "MIRROR_PAD", x=CUBE, paddings=PADDINGS, mode=("REFLECT", "SYMMETRIC"), sizes=LARGE, vary=INDEX_TYPES, empty=""
    ),
    Moving("TILE", x=Data("a b"), multiples=Param([2, 1], [1, 3], dtype="I"), vary=INDEX_TYPES),
    Moving(
        "BROADCAST_TO",
        x=Data("1 b"),
        shape=Param(lambda s: [3, s.b], lambda s: [2, 1, s.b], dtype="I"),
        vary=INDEX_TYPES,
        version=2,
    ),
    Moving(
        "BROADCAST_ARGS", x=Param([2, 1, 3], [1, 1, 1], dtype="T"), y=Param([4, 1], [3], dtype="T"), types="int32 int64"
    ),
    Moving("FILL", shape=Param([2, 3], [4], dtype="I"), value=Data(""), vary=INDEX_TYPES),
    Moving(
        "RANGE",
        start=Param(0, -2, dtype="T"),
        limit=Param(5, 8, dtype="T"),
        delta=Param(1, 3, dtype="T"),
        types="int32 int64 float32",
    ),
    Moving("REVERSE_V2", x=CUBE, axes=Param([0], [-1], [1, 2])),
    Moving(
        "REVERSE_SEQUENCE", x=Data("a 4 c"), lengths=Index("a", 5, dtype="I"), seq_dim=1, batch_dim=0, vary=INDEX_TYPES
    ),
    Moving(
        "GATHER",
        x=CUBE,
        indices=(Index("k", 3, dtype="I"), Index("", 3, dtype="I"), Index("k m", 3, dtype="I")),
        axis=(0, 1, -1),
        sizes=LARGE,
        vary=INDEX_TYPES,
        empty="km",
    ),
    Moving(
        "GATHER",
        label="in batches",
        x=CUBE,
        indices=(Index("a k", 3), Index("a k m", 3)),
        axis=(1, 2),
        batch_dims=1,
        sizes=LARGE,
        types="float32",
        empty="km",
    ),
    Moving(
        "GATHER_ND",
        x=CUBE,
        indices=(Index("k 2", 3, dtype="I"), Index("3", 3, dtype="I"), Index("k m 1", 3, dtype="I")),
        sizes=LARGE,
        vary=INDEX_TYPES,
        empty="km",
    ),
    Moving(
        "EMBEDDING_LOOKUP",
        indices=Index("a", 5),
        rows=(weights("5 b"), weights("5 b c")),
        types="float32 hybrid",
        gives="float32",
    ),
    Moving("SCATTER_ND", indices=Index("k 1", 3), updates=Data("k 2"), shape=Param([3, 2], [4, 2])),
    Moving(
        "SPARSE_TO_DENSE",
        indices=Index("k 1", 6, unique=True),
        shape=Param([6], [8]),
        values=(Data("k"), Data("")),
        default=Data(""),
    ),
    Moving(
        "DYNAMIC_UPDATE_SLICE",
        x=Data("a b 2"),
        update=(Data("1 k 2"), Data("a 2 1")),
        starts=Index("3", 6, low=-1, dtype="I"),
        sizes=LARGE | dict(k=(1, 3)),
        vary=INDEX_TYPES,
        empty="k",
    ),
    Moving(
        "ONE_HOT",
        indices=Index("a b", 5, low=-1, dtype="I"),
        depth=Param(4, 2),
        on=Data(""),
        off=Data(""),
        axis=(-1, 0, 1),
        vary=INDEX_TYPES,
    ),
    Moving(
        "SELECT",
        condition=(Data("a b", dtype="bool"), Data("a", dtype="bool"), Data("", dtype="bool")),
        x=Data("a b"),
        y=Data("a b"),
        sizes=dict(b=(2, 5)),  # a result of one element keeps whatever shape the file gives it
    ),
    Moving(
        "SELECT_V2",
        condition=(Data("a b", dtype="bool"), Data("b", dtype="bool")),
        x=(Data("a b"), Data("")),
        y=(Data("a 1"), Data("a b")),
        sizes=dict(b=(2, 5)),
    ),
    Moving("WHERE", x=(Data("a b"), Data("a")), gives="int64", sized_by_data=True),
    Moving("MATRIX_DIAG", x=(Data("a b"), Data("a")), types=DIAGONAL_TYPES),
    Moving(
        "MATRIX_SET_DIAG",
        x=Data("n a b"),
        diagonal=Data("n k"),
        sizes=dict(k=lambda s: min(s.a, s.b)),
        types=DIAGONAL_TYPES,
    ),
    LiteRow(
        "WHILE",
        label="filling an array",
        call=fill_array,
        x=Data("3", without="special"),
        start=(0, 1),
        limit=(4.0, np.inf),
        is_read=FLAGS,
        types="float32",
    ),
    LiteRow("WHILE", label="growing", call=grow, x=Data("a 3", -99, 99), empty="", types="float32"),
    LiteRow("IF WHILE", label="nested", call=nest, x=Data("a 2"), empty="", types="float32"),
    LiteRow(
        "IF",
        call=lambda x: tf.cond(x[0, 0] > 0, lambda: x * 2, lambda: tf.concat([x, x], 0)),
        x=Data("a b"),
        empty="",
        types="float32",
    ),
    LiteRow(
        "RFFT2D REAL IMAG COMPLEX_ABS",
        call=spectrum,
        x=(Data("2 4 8", without="special"), Data("2 5 6", without="special")),
        length=([8], [4, 8], [4]),
        types="float32",
    ),
]

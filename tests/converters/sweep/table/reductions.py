"""Reductions and running results"""

from tests.converters.sweep.rows import Data, Param, Row
from tests.converters.sweep.table.sorting import without_nan

FLOATS = "float32 float16 bfloat16 float64"
CUBE = Data("a b c")
AXES = Param(0, -1, [1], [0, 2], [-1, 1], [0, 1, 2], [])
AXIS = Param(-1, 0, 1, -3)

ROWS = [
    Row("All Any Max Mean Min Prod Sum", input=CUBE, axis=AXES),
    Row("EuclideanNorm", input=CUBE, axis=AXES, types=FLOATS),
    Row(
        "EuclideanNorm",
        label="integers",
        input=Data("a b", 0, 2),
        axis=Param(0, [0, 1]),
        types="int32 int64 int8 int16 uint8 uint16 uint32 uint64",
        note="A sum of squares does not overflow, as it does in TensorFlow.",
    ),
    # TensorFlow misreads an int16 axis.
    Row("ArgMax ArgMin", input=(CUBE, Data("a b c d")), dimension=AXIS, types={"Tidx": "int32 int64"}),
    Row("Cumsum Cumprod", x=CUBE, axis=AXIS),
    Row(
        "CumulativeLogsumexp",
        x=Data("a b c", values=without_nan),
        axis=AXIS,
        note="A NaN spreads to all later results, whereas TensorFlow takes some other number for it.",
    ),
    Row("Softmax LogSoftmax", logits=(Data("a b"), CUBE, Data("a"))),
]

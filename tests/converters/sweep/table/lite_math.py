"""TensorFlow Lite: arithmetic, activations and reductions"""

from dataclasses import replace

from tests.converters.sweep.lite import ALL_TYPES, TYPES, LiteRow, bias, weights
from tests.converters.sweep.rows import Data, Index, Param

FUSED = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1", "TANH", "SIGN_BIT")
ANY = (Data("a b"), Data(""), Data("a b c d"))
OTHER = (Data("a b"), Data("b"), Data("a 1"), Data(""), Data("c 1 1"))
PAIR = dict(x=Data("a b"), y=OTHER)
DIVISOR = tuple(Data(x, values=lambda s, shape: s.rng.choice([-7, -2.5, -4, 1, 3], shape)) for x in ("a b", "b", ""))
AXES = Param([1], 0, [-1, 0], [0, 1, 2], [1, 1], [])
REDUCTION = dict(x=Data("a b c"), axes=AXES, keep_dims=(False, True), table="Reducer")
FLAGS = (False, True)
ORDER_DECIDES = "Whether the interpreter keeps a NaN depends on its place."
CLAMPS = "Without XNNPACK, the interpreter gives the largest float for an infinity."
ORDERED = Data("a b c", without="special")
SEGMENTS = dict(ids=(Index("a", 4, low=-1), Index("a b", 4)), count=Param(4, [5]))


def table_steps(s):
    """In 16 bits the interpreter interpolates in a table."""
    return 24 if s.T == "qint16" else 1


ROWS = [
    LiteRow("ADD SUB MUL", **PAIR, fused_activation_function=FUSED, note=CLAMPS),
    LiteRow("DIV", x=Data("a b"), y=DIVISOR, fused_activation_function=FUSED),
    LiteRow("FLOOR_DIV FLOOR_MOD", x=Data("a b"), y=DIVISOR, types="float32 int32 int16 int8"),
    LiteRow(
        "MAXIMUM MINIMUM",
        x=Data("a b", without="special"),
        y=tuple(replace(x, without="special") for x in OTHER),
        types=ALL_TYPES,
        note=ORDER_DECIDES,
    ),
    LiteRow("SQUARED_DIFFERENCE", **PAIR),
    LiteRow("NOT_EQUAL", **PAIR, gives="bool", types=f"{TYPES} bool"),
    LiteRow("EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", **PAIR, gives="bool", types=f"{TYPES} int16 bool"),
    LiteRow("LOGICAL_AND LOGICAL_OR", **PAIR, types="bool"),
    LiteRow("LOGICAL_NOT", x=ANY, types="bool"),
    LiteRow("BITWISE_XOR", **PAIR, types="int32 int8 uint8 int16 uint16 uint32"),
    LiteRow("RIGHT_SHIFT", x=Data("a b"), y=Data("b", -2, 40), types="int32 int8 int16"),
    LiteRow("RIGHT_SHIFT", label="unsigned", x=Data("a b"), y=Data("b", 0, 40), types="uint8 uint16 uint32"),
    LiteRow("POW", x=Data("a b", -9, 9), y=(Data("a b", 0, 6), Data("", 0, 6))),
    LiteRow("ATAN2", y=Data("a b"), x=Data("a b"), types="float32 float64"),
    LiteRow("ADD_N", inputs=([Data("a b")] * 2, [Data("a")] * 3)),
    LiteRow("ABS NEG SIGN SQUARE CEIL FLOOR ROUND RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH ZEROS_LIKE", x=ANY),
    LiteRow("SIN COS", x=Data("a b", -1000, 1000)),
    LiteRow("EXP ELU", x=ANY, steps=table_steps),
    LiteRow("LOG SQRT RSQRT", x=ANY, types="float32"),
    LiteRow("LOG SQRT RSQRT", label="positive", x=Data("a b", 0.2, 3.8), steps=table_steps),
    LiteRow("GELU", x=ANY, approximate=FLAGS, steps=table_steps),
    LiteRow("LOGISTIC", x=ANY, span=(0, 1), steps=table_steps),
    LiteRow("TANH", x=ANY, span=(-1, 1), steps=table_steps),
    LiteRow("LEAKY_RELU", x=ANY, alpha=(0.2, 0.0, 1.5, -0.5)),
    LiteRow("PRELU", x=Data("a b c"), slope=(weights("c"), weights("1 b c"), weights("b 1"))),
    LiteRow(
        "SOFTMAX", x=(Data("a b"), Data("a"), Data("a b c d")), beta=(1.0, 0.5, 2.0), span=(0, 1), steps=table_steps
    ),
    LiteRow("LOG_SOFTMAX", x=(Data("a b"), Data("a b c")), span=(-15.9375, 0.0625)),
    LiteRow("L2_NORMALIZATION", x=(Data("a b"), Data("a b c d")), table="L2Norm", span=(-1, 1)),
    LiteRow("BUCKETIZE", x=ANY, boundaries=([-1.0, 0.0, 0.5, 3.0], [1.0]), gives="int32"),
    LiteRow(
        "FAKE_QUANT",
        x=Data("a b c", without="special ties"),
        note="A value halfway between two steps is rounded as in TensorFlow, and NaN stays NaN.",
        min=(-1.0, 0.0, -0.3),
        max=(1.0, 6.0),
        num_bits=(8, 4),
        types="float32",
    ),
    LiteRow(
        "CAST",
        x=Data("a b", 0, 100),
        types="float32 int32 int64 float16 int8 uint8 int16 uint32 bool",
        vary=dict(To=("int32", "float32", "bool", "uint8", "int64", "int16")),
        gives="To",
    ),
    LiteRow(
        "QUANTIZE",
        x=Data("a b", -1e4, 1e4),
        vary=dict(To=("qint8", "quint8", "qint16")),
        gives="To",
        span=(-1, 2),
        types="float32 qint8 quint8",
    ),
    LiteRow("DEQUANTIZE", x=ANY, gives="float32", types="qint8 quint8 qint16 float16"),
    LiteRow("SUM MEAN REDUCE_PROD", **REDUCTION, types="float32 int32 int64"),
    # The interpreter leaves a quantised reduction of nothing unwritten.
    LiteRow("SUM MEAN", label="quantised", **REDUCTION, types="qint8 quint8 qint16", empty=""),
    LiteRow(
        "REDUCE_PROD",
        label="quantised",
        **REDUCTION | dict(x=Data("a b c", -1.1, 1.1)),
        steps=table_steps,
        types="qint8 qint16",
        empty="",
    ),
    LiteRow(
        "REDUCE_MAX REDUCE_MIN",
        **REDUCTION | dict(x=ORDERED),
        note=f"{ORDER_DECIDES} The extreme of nothing is infinite, not the largest float.",
    ),
    LiteRow("REDUCE_ANY REDUCE_ALL", **REDUCTION, types="bool"),
    LiteRow(
        "ARG_MAX ARG_MIN",
        x=ORDERED,
        note=ORDER_DECIDES,
        at=Param(-1, 0, [1]),
        output_type=("int64", "int32"),
        gives="output_type",
        empty="",
    ),
    LiteRow("CUMSUM", x=Data("a b"), at=Param(0, -1), exclusive=FLAGS, reverse=FLAGS),
    LiteRow(
        "TOPK_V2",
        x=(ORDERED, Data("c", without="special")),
        note=ORDER_DECIDES,
        k=Param(1, 3),
        sizes=dict(c=(3, 6)),
        gives="T int32",
    ),
    LiteRow("UNIQUE", x=Data("a"), idx_out_type=("int32", "int64"), gives="T idx_out_type", sized_by_data=True),
    LiteRow(
        "SEGMENT_SUM", x=Data("a b"), ids=lambda s: (s.rng.integers(0, 2, s.a).cumsum() * (s.a > 0)).astype("int32")
    ),
    LiteRow("UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD", x=Data("a b c"), **SEGMENTS),
    LiteRow(
        "UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN",
        x=ORDERED,
        **SEGMENTS,
        note="A NaN is kept, where the interpreter skips it.",
    ),
    LiteRow(
        "FULLY_CONNECTED",
        x=(Data("a c"), Data("a b c"), Data("c"), Data("a b 2 c")),
        kernel=weights("k c"),
        offset=(bias("k"), None),
        keep_num_dims=FLAGS,
        fused_activation_function=FUSED[:5],
        asymmetric_quantize_inputs=FLAGS,
        types="float32 hybrid qint8 quint8 qint16",
        version=6,
    ),
    LiteRow(
        "FULLY_CONNECTED",
        label="flattening",
        x=(Data("a 2 3"), Data("a 12"), Data("2 3")),
        kernel=weights("k 6"),
        offset=bias("k"),
        types="float32",
    ),
    LiteRow(
        "FULLY_CONNECTED",
        label="computed weights",
        x=Data("a b 3"),
        kernel=Data("k 3"),
        offset=Data("k"),
        keep_num_dims=FLAGS,
        types="float32",
    ),
    LiteRow(
        "BATCH_MATMUL",
        x=Data(lambda s: "n k a" if s.adj_x else "n a k"),
        y=Data(lambda s: f"{s.batch} b k" if s.adj_y else f"{s.batch} k b"),
        adj_x=FLAGS,
        adj_y=FLAGS,
        vary=dict(batch=("n", "", "m 1")),
    ),
]

"""Arithmetic, bits and casts"""

import numpy as np
import tensorflow as tf

from tests.converters.sweep import values
from tests.converters.sweep.forms import TYPES
from tests.converters.sweep.rows import Data, Row

X = (Data("a b"), Data("a 1"), Data(""), Data("c 1 b"))
Y = (Data("a b"), Data("b"), Data("a 1"), Data(""))
ANY = (Data("a b"), Data(""))
FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = [name for name in TYPES if "int" in name]


def divisors(s, shape):
    dtype = np.dtype(tf.as_dtype(s.T).as_numpy_dtype)
    drawn = values.draw(s.rng, s.kind, shape, dtype)
    if s.T in FLOATS:
        return drawn
    may_meet_least = s.kind == "special" or not s.at_run_time("y")  # onnxruntime dies of the least integer over -1
    return np.where((drawn == 0) | ((drawn == -1) & may_meet_least), dtype.type(3), drawn)


def cast_to_all(x):
    """A float goes to an integer only within that type's range."""

    def fitting(name):
        if not x.dtype.is_floating:
            return x
        wide, limits = tf.cast(x, tf.float64), np.iinfo(name)
        return tf.where((wide > limits.min - 1.0) & (wide < limits.max + 1.0), x, tf.zeros_like(x))

    return [tf.cast(fitting(name) if name in INTEGERS else x, name) for name in TYPES]


def bitcast_to_integers(x):
    return [tf.bitcast(x[:, : tf.as_dtype(name).size // x.dtype.size or None], name) for name in INTEGERS]


ROWS = [
    Row("Add AddV2 Sub Mul SquaredDifference Maximum Minimum", x=X, y=Y),
    Row("RealDiv DivNoNan MulNoNan Xdivy", x=X, y=Y),
    Row(
        "Div TruncateDiv FloorDiv Mod TruncateMod FloorMod",
        x=X,
        y=tuple(Data(y.shape, values=divisors) for y in Y),
        note="An integer over 0 gives 0, where TensorFlow raises an error.",
    ),
    Row("AddN", inputs=([Data("a b")] * 3, [Data("a b")], [Data("")] * 2)),
    Row("Abs Neg Sign Square Reciprocal Inv Ceil Floor Rint Round", x=ANY),
    Row("Pow", x=X, y=Y, types=" ".join(FLOATS)),
    Row(
        "Pow",
        label="of integers",
        x=X,
        y=tuple(Data(y.shape, low=0) for y in Y),
        types="int32 int64 int8 int16",
        note="A negative exponent gives a meaningless result, where TensorFlow raises an error.",
    ),
    Row("Pow", label="by a number", call=lambda x, y: x**y, x=ANY, y=(2.0, 0.5, -0.5, -1.0, 3.0, 0.0, 1.5)),
    Row("ClipByValue", t=Data("a b"), clip_value_min=ANY, clip_value_max=ANY),
    Row(
        "CheckNumerics",
        tensor=ANY,
        message="not finite",
        note="NaN and infinity pass, where TensorFlow raises an error.",
    ),
    Row("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", x=X, y=Y),
    Row("Invert", x=ANY),
    Row(
        "Cast",
        call=cast_to_all,
        x=ANY,
        types=" ".join(TYPES),
        note="As in TensorFlow, the integer of NaN or of a float out of its range depends on the device.",
    ),
    Row(
        "Cast",
        label="with Truncate",
        x=ANY,
        types=dict(SrcT="float32 float16 int32", DstT="float32 bfloat16 float64"),
        refused={
            "`Truncate=True` to a shorter float": lambda f: f.Truncate and f.DstT == "bfloat16" and f.SrcT != "int32"
        },
    ),
    Row("Bitcast", call=bitcast_to_integers, x=Data("a 8"), types=" ".join(INTEGERS)),
    Row(
        "Bitcast",
        label="of floats",
        input=ANY,
        types=dict(T="float32 int32", type="float32 int32"),
        refused={"a float on one side and another type on the other": lambda f: f.type != f.T},
    ),
    Row(
        "Bitcast",
        label="for the sign",
        call=lambda x: tf.bitwise.bitwise_and(tf.bitcast(tf.where(tf.math.is_nan(x), 0.0, x), tf.int32), -(2**31)),
        x=ANY,
        note="A float32 converts if only its sign bit is kept, as in Keras's argmax. NaN counts as positive.",
    ),
]

"""Comparisons, logic and selection"""

import tensorflow as tf

from tests.converters.sweep.rows import Data, Param, Row

X = (Data("a b"), Data("a 1"), Data(""), Data("c 1 b"))
Y = (Data("a b"), Data("b"), Data("a 1"), Data(""))
ANY = (Data("a b"), Data(""))


def after_equality(x, y):
    """TensorFlow does not know the rank of `==` between open sizes."""
    same = tf.where(x == y, x, 0.0)
    rows = tf.compat.v1.where(tf.reduce_any(x != y, -1), x, y)
    return rows, tf.matmul(same, y, transpose_b=True), tf.einsum("...a,...a->...", same, y)


def of_unknown_rank(x, y, rank):
    """A slice of run-time length leaves the reshaped tensor without a rank."""
    hidden = tf.reshape(x, tf.shape(x)[:rank])
    chosen = tf.where(hidden > 0, hidden, 0.0), tf.compat.v1.where(hidden > 0, x, y)
    return *chosen, 2.0**hidden, tf.matmul(hidden, y, transpose_b=True), tf.einsum("...a,...a->...", hidden, y)


ROWS = [
    Row("Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr", x=X, y=Y),
    Row(
        "Equal NotEqual",
        x=X,
        y=Y,
        note="Open sizes that turn out not to broadcast are an error, where TensorFlow's `==` gives a single False.",
    ),
    Row(
        "Equal NotEqual",
        label="of other shapes",
        x=Data("a 2"),
        y=Data("3"),
        incompatible_shape_error=False,
        types="float32 int32",
    ),
    Row("Equal", label="and what follows it", call=after_equality, x=Data("a b"), y=Data("a b")),
    Row("ApproximateEqual", x=ANY[0], y=ANY[0], tolerance=(1e-5, 0.5)),
    Row("LogicalNot IsFinite IsInf IsNan", x=ANY),
    Row("Select", condition=(Data("a b c"), Data("a"), Data("")), x=Data("a b c"), y=Data("a b c")),
    Row("Select", label="of unknown rank", call=of_unknown_rank, x=Data("a b"), y=Data("a b"), rank=Param(2)),
    Row("SelectV2", condition=Y, t=X, e=Y),
]

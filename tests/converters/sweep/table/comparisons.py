"""Comparisons, logic and selection"""

from tests.converters.sweep.rows import Data, Row

X = (Data("a b"), Data("a 1"), Data(""), Data("c 1 b"))
Y = (Data("a b"), Data("b"), Data("a 1"), Data(""))
ANY = (Data("a b"), Data(""))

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
    Row("ApproximateEqual", x=ANY[0], y=ANY[0], tolerance=(1e-5, 0.5)),
    Row("LogicalNot IsFinite IsInf IsNan", x=ANY),
    Row("Select", condition=(Data("a b c"), Data("a"), Data("")), x=Data("a b c"), y=Data("a b c")),
    Row("SelectV2", condition=Y, t=X, e=Y),
]

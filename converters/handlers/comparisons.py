"""Comparisons, each in its operands' own type. tf2onnx makes floats of integers, and integers of bfloat16."""

import math
import operator

from onnxcl.converters.handlers.values import Value, translates

translates("Greater")(operator.gt)
translates("Less")(operator.lt)


@translates("Equal")
def equal(x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    if not incompatible_shape_error and x.has_rank and y.has_rank and _never_broadcast(x, y):
        return x.constant(False, bool)
    return x.equal(y)


@translates("NotEqual")
def not_equal(x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    return ~equal(x, y, incompatible_shape_error=incompatible_shape_error)


def _never_broadcast(x: Value, y: Value) -> bool:
    pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    return any(a != b and {a, b}.isdisjoint((1, None)) for a, b in pairs)


@translates("ApproximateEqual")
def approximately_equal(x: Value, y: Value, *, tolerance: float = 1e-5) -> Value:
    return abs(x - y) <= tolerance


@translates("IsInf")
def is_infinite(x: Value) -> Value:
    return x.widened().apply("IsInf")


@translates("IsFinite")
def is_finite(x: Value) -> Value:
    return abs(x) < math.inf

"""The derivatives of the scalar functions. A function that is missing here is piecewise constant.

Each gets the cotangent, the result and the arguments. It reads the result where it can, since that is stored anyway.
"""

import math
from collections.abc import Callable

from onnxcl.graph.tensor import Tensor, where

Derivative = Callable[..., Tensor]


def _unbounded(derivative: Derivative) -> Derivative:
    """For a derivative that can be infinite: a zero cotangent, as from `where` or a saturation, must not give NaN."""
    return lambda g, *values: where(g.equal(0), 0, derivative(g, *values))


def _erf(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return g * (2 / math.sqrt(math.pi)) * (-x * x).map("exp")


DERIVATIVES: dict[str, tuple[Derivative | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (
        lambda g, y, a, b: g / b if b.value is not None else where(g.equal(0), 0, g / b),
        _unbounded(lambda g, y, a, b: -(g * y) / b),
    ),
    "rem": (lambda g, y, a, b: g, lambda g, y, a, b: -g * ((a - y) / b).map("round")),
    "round_to_float16": (lambda g, y, x: g,),
    "round_to_bfloat16": (lambda g, y, x: g,),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: where(x > 0, g, where(x < 0, -g, 0)),),
    # A tie goes to the second argument, so that Relu and Clip are flat at their bounds.
    "max": (lambda g, y, a, b: where(y > b, g, 0), lambda g, y, a, b: where(y > b, 0, g)),
    "min": (lambda g, y, a, b: where(y < b, g, 0), lambda g, y, a, b: where(y < b, 0, g)),
    "where": (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    "pow": (
        _unbounded(lambda g, y, a, b: where(b.equal(0), 0, g * b * a.map("pow", b - 1))),
        _unbounded(lambda g, y, a, b: where(a > 0, g * y * a.map("log"), 0)),
    ),
    "sqrt": (_unbounded(lambda g, y, x: g * 0.5 / y),),
    "exp": (_unbounded(lambda g, y, x: g * y),),
    "expm1": (_unbounded(lambda g, y, x: g * (y + 1)),),
    "log": (_unbounded(lambda g, y, x: g / x),),
    "log1p": (_unbounded(lambda g, y, x: g / (1 + x)),),
    "erf": (_erf,),
    "quick_erf": (_erf,),
    "sin": (lambda g, y, x: g * x.map("cos"),),
    "cos": (lambda g, y, x: -g * x.map("sin"),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "asin": (_unbounded(lambda g, y, x: g / (1 - x * x).map("sqrt")),),
    "acos": (_unbounded(lambda g, y, x: -g / (1 - x * x).map("sqrt")),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "sinh": (_unbounded(lambda g, y, x: g * x.map("cosh")),),
    "cosh": (_unbounded(lambda g, y, x: g * x.map("sinh")),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "asinh": (lambda g, y, x: g / (x * x + 1).map("sqrt"),),
    "acosh": (_unbounded(lambda g, y, x: g / (x * x - 1).map("sqrt")),),
    "atanh": (_unbounded(lambda g, y, x: g / (1 - x * x)),),
}

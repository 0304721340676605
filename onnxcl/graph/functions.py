"""The scalar functions that `Map` applies. A row holds a function's NumPy form and its OpenCL C text.

The C text must suit scalars and vectors alike. `{0}`, `{1}` and `{2}` are the arguments, `{T}` is their type, `{U}` and
`{S}` are the unsigned and the signed integer type of that size, and `{n}` is the number of lanes. A bool is an `int`
that holds 0 or 1.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcl.graph.dims import Dim, larger, smaller
from onnxcl.graph.dtypes import FLOAT16, Data, round_to_bfloat16


@dataclass(frozen=True)
class Function:
    numpy: Callable[..., Any]
    c: Mapping[str, str]  # by the kind of the arguments, or "double"; a kind that is missing is a type error
    sizes: Callable[..., Any] | None = None  # the same function on symbolic sizes
    predicate: bool = False  # whether the result is a bool
    cheap: bool = True  # whether computing it again beats storing it


def _floats(text: str) -> dict[str, str]:
    return {"float": text}


def _integers(text: str) -> dict[str, str]:
    return {"signed": text, "unsigned": text}


def _exact(text: str) -> dict[str, str]:
    return _integers(text) | {"bool": text}


def _any(text: str) -> dict[str, str]:
    return _exact(text) | _floats(text)


def _arithmetic(symbol: str) -> dict[str, str]:
    # Signed overflow is undefined in C, and wraps in ONNX.
    wrapping = f"convert_{{T}}(convert_{{U}}({{0}}) {symbol} convert_{{U}}({{1}}))"
    return _floats(f"{{0}} {symbol} {{1}}") | _integers(wrapping)


def _library(name: str, numpy: Callable[..., Any], arguments: str = "{0}") -> Function:
    return Function(numpy, _floats(f"{name}({arguments})"), cheap=False)


def _own(name: str, numpy: Callable[..., Any]) -> Function:
    """A function of which the prelude has a faster form for floats."""
    return Function(numpy, {"float": f"own_{name}{{n}}({{0}})", "double": f"{name}({{0}})"}, cheap=False)


def _comparison(symbol: str, rule: Callable[..., Any]) -> Function:
    return Function(rule, _any(f"convert_int{{n}}({{0}} {symbol} {{1}}) & 1"), rule, predicate=True)


def _extreme(symbol: str, numpy: Callable[..., Any], sizes: Callable[..., Any]) -> Function:
    # Not fmax or fmin, which drop NaN.
    keeps_nan = f"({{0}} {symbol} {{1}}) | ({{0}} != {{0}}) ? {{0}} : {{1}}"
    return Function(numpy, _exact(f"{{0}} {symbol} {{1}} ? {{0}} : {{1}}") | _floats(keeps_nan), sizes)


def _divide(a: Data, b: Data) -> Data:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _divide_sizes(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    magnitude = abs(a) // abs(b)
    return magnitude if (a >= 0) == (b > 0) else -magnitude


def _through_math(function: Callable[[float], float]) -> Callable[[Data], Data]:
    return lambda x: np.asarray(np.frompyfunc(function, 1, 1)(x), x.dtype)


_NEGATED = "convert_{T}(-convert_{U}({0}))"
# Dividing by 0, or the least integer by -1, raises SIGFPE on a CPU. The quotient and the remainder by 0 are 0 here.
_SIGNED_DIVISOR = "(({1} == ({T})0) | ({1} == ({T})-1) ? ({T})1 : {1})"
_UNSIGNED_DIVISOR = "({1} == ({T})0 ? ({T})1 : {1})"
_TOO_FAR = "convert_{U}({1}) >= ({U})(8 * sizeof({T}) / vec_step({T}))"
# 1 - 2^p(|x|), with p a minimax fit: within 1e-6 of erf, and without a branch.
_QUICK_ERF = (
    "copysign(1 - native_exp2(fabs({0}) * mad(fabs({0}), mad(fabs({0}), mad(fabs({0}), mad(fabs({0}), "
    "({T})-0.002944164f, ({T})0.029590063f), ({T})-0.14866565f), ({T})-0.91850936f), ({T})-1.627889f)), {0})"
)

FUNCTIONS: dict[str, Function] = {
    "add": Function(np.add, _arithmetic("+"), operator.add),
    "sub": Function(np.subtract, _arithmetic("-"), operator.sub),
    "mul": Function(np.multiply, _arithmetic("*"), operator.mul),
    "div": Function(  # integers round towards zero
        _divide,
        {
            "float": "{0} / {1}",
            "signed": f"{{1}} == ({{T}})0 ? ({{T}})0 : {{1}} == ({{T}})-1 ? {_NEGATED} : {{0}} / {_SIGNED_DIVISOR}",
            "unsigned": f"{{1}} == ({{T}})0 ? ({{T}})0 : {{0}} / {_UNSIGNED_DIVISOR}",
        },
        _divide_sizes,
        cheap=False,
    ),
    "exact_div": Function(_divide, _floats("exact_div{n}({0}, {1})"), cheap=False),
    "rem": Function(  # takes the sign of the dividend
        np.fmod,
        {"float": "fmod({0}, {1})", "signed": f"{{0}} % {_SIGNED_DIVISOR}", "unsigned": f"{{0}} % {_UNSIGNED_DIVISOR}"},
        lambda a, b: 0 if b == 0 else a - _divide_sizes(a, b) * b,
        cheap=False,
    ),
    "neg": Function(np.negative, _floats("-{0}") | _integers(_NEGATED), operator.neg),
    "abs": Function(np.abs, _floats("fabs({0})") | _integers("convert_{T}(abs({0}))"), abs),
    "max": _extreme(">", np.maximum, larger),
    "min": _extreme("<", np.minimum, smaller),
    "floor": Function(np.floor, _floats("floor({0})")),
    "ceil": Function(np.ceil, _floats("ceil({0})")),
    "round": Function(np.rint, _floats("rint({0})")),  # halves go to the even neighbour
    "round_to_float16": Function(lambda x: x.astype(FLOAT16), _floats("from_float16_{n}(to_float16_{n}({0}))")),
    "round_to_bfloat16": Function(round_to_bfloat16, _floats("from_bfloat16_{n}(to_bfloat16_{n}({0}))")),
    "equal": _comparison("==", operator.eq),
    "less": _comparison("<", operator.lt),
    "less_equal": _comparison("<=", operator.le),
    "and": Function(np.bitwise_and, _exact("{0} & {1}")),
    "or": Function(np.bitwise_or, _exact("{0} | {1}")),
    "xor": Function(np.bitwise_xor, _exact("{0} ^ {1}")),
    "not": Function(np.invert, _integers("~{0}") | {"bool": "{0} ^ 1"}),
    # OpenCL takes a shift count modulo the width; NumPy shifts everything out.
    "shift_left": Function(np.left_shift, _integers(f"{_TOO_FAR} ? ({{T}})0 : {{0}} << {{1}}")),
    "shift_right": Function(
        np.right_shift,
        {
            "signed": f"{_TOO_FAR} ? ({{0}} < ({{T}})0 ? ({{T}})-1 : ({{T}})0) : {{0}} >> {{1}}",
            "unsigned": f"{_TOO_FAR} ? ({{T}})0 : {{0}} >> {{1}}",
        },
    ),
    "rotate": Function(lambda x, n: x << n | x >> (8 * x.itemsize - n), {"unsigned": "rotate({0}, {1})"}),
    "where": Function(np.where, _any("convert_{S}({0}) != ({S})0 ? {1} : {2}"), lambda c, a, b: a if c else b),
    "pow": _library("pow", np.power, "{0}, {1}"),
    "sqrt": _library("sqrt", np.sqrt),
    "exact_sqrt": Function(np.sqrt, _floats("exact_sqrt{n}({0})"), cheap=False),
    "exp": _own("exp", np.exp),
    "expm1": _library("expm1", np.expm1),
    "log": _library("log", np.log),
    "log1p": _library("log1p", np.log1p),
    "erf": _own("erf", _through_math(math.erf)),
    "quick_erf": Function(_through_math(math.erf), _floats(_QUICK_ERF), cheap=False),
    "sin": _library("sin", np.sin),
    "cos": _library("cos", np.cos),
    "tan": _library("tan", np.tan),
    "asin": _library("asin", np.arcsin),
    "acos": _library("acos", np.arccos),
    "atan": _library("atan", np.arctan),
    "sinh": _library("sinh", np.sinh),
    "cosh": _library("cosh", np.cosh),
    "tanh": _own("tanh", np.tanh),
    "asinh": _library("asinh", np.arcsinh),
    "acosh": _library("acosh", np.arccosh),
    "atanh": _library("atanh", np.arctanh),
}

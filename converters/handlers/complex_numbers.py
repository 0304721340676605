"""ONNX computes with no complex numbers, so each complex tensor becomes two real ones before translation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto, helper

from onnxcl.converters.failures import Refusal
from onnxcl.converters.handlers.bits import has_sign_bit
from onnxcl.converters.handlers.transcendental import atan2
from onnxcl.converters.handlers.values import Value, keywords

PART_TYPES: dict[int, int] = {TensorProto.COMPLEX64: TensorProto.FLOAT, TensorProto.COMPLEX128: TensorProto.DOUBLE}

# These do the same to the real and to the imaginary parts.
LINEAR = frozenset(
    """Add AddN AddV2 BroadcastTo ConcatV2 Cumsum EnsureShape ExpandDims Fill GatherNd GatherV2 Identity Mean MirrorPad
    Neg Pack Pad PadV2 Reshape ReverseV2 Roll Select SelectV2 Slice Split SplitV Squeeze StopGradient StridedSlice Sub
    Sum Tile Transpose Unpack ZerosLike TFL_CONCATENATION""".split()  # noqa: SIM905
)
PRODUCTS = frozenset(("BatchMatMul", "BatchMatMulV2", "Einsum", "MatMul"))
MEASURES = frozenset(("Rank", "Shape", "Size"))
FORMULAS: dict[str, Callable[..., Complex | Value]] = {}


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value
    stacked: Value | None = None  # both parts on a first axis, if that is how they were computed

    def each(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))


_Formula = TypeVar("_Formula", bound=Callable[..., Complex | Value])


def translates_complex(*operations: str) -> Callable[[_Formula], _Formula]:
    """Like `translates`, for nodes with a complex input or result."""

    def register(formula: _Formula) -> _Formula:
        FORMULAS.update(dict.fromkeys(operations, formula))
        return formula

    return register


def split_complex_tensors(graph: Any, nodes: list[Any]) -> list[Any]:
    if not any(dtype in PART_TYPES for node in nodes for dtype in node.output_dtypes):
        return nodes
    graph.delete_unused_nodes(graph.outputs)
    graph.topological_sort(graph.get_nodes())
    parts: dict[str, Complex] = {}
    for node in list(graph.get_nodes()):
        if not parts.keys() & set(node.input) and not PART_TYPES.keys() & set(node.output_dtypes):
            continue
        inputs = [parts.get(name) or Value(graph, name, node.name) for name in node.input]
        results = list(zip(node.output, node.output_shapes, _lowered(graph, node, inputs), strict=True))
        graph.remove_node(node.name)
        for name, shape, result in results:
            if isinstance(result, Complex):
                parts[name] = replace(result, real=_known_as(result.real, shape), imag=_known_as(result.imag, shape))
            else:
                _known_as(result, shape, name)
            if name in parts and name in graph.outputs:
                raise Refusal(node.name, "its complex result is an output. Return its real and imaginary parts")
    return list(graph.get_nodes())


def _known_as(x: Value, shape: list[int] | None, name: str | None = None) -> Value:
    """A copy that has the shape that TensorFlow found, and perhaps its name."""
    outputs, dtypes = [name] if name else None, [x.graph.get_dtype(x.name)]
    node = x.graph.make_node("Identity", [x.name], outputs=outputs, op_name_scope=x.scope, dtypes=dtypes)
    if shape is not None:
        x.graph.set_shape(node.output[0], shape)
    return Value(x.graph, node.output[0], x.scope)


def _lowered(graph: Any, node: Any, inputs: Sequence[Any]) -> Sequence[Complex | Value]:
    if node.is_const():
        contents, blank = node.get_tensor_value(as_list=False), Value(graph, node.output[0], node.name)
        return [Complex(*(blank.constant(part, part.dtype) for part in (contents.real, contents.imag)))]
    if node.type in LINEAR or (node.type == "Einsum" and len(inputs) == 1):
        real = _repeated(node, [x.real if isinstance(x, Complex) else x for x in inputs])
        imag = _repeated(node, [x.imag if isinstance(x, Complex) else x for x in inputs])
        return list(map(Complex, real, imag))
    if node.type == "ConjugateTranspose":
        node.type = "Transpose"
        return _lowered(graph, node, [conjugate(inputs[0]), inputs[1]])
    if node.type in MEASURES:
        return _repeated(node, [inputs[0].real])
    if node.type in PRODUCTS:
        return [_product(node, *inputs)]
    if (formula := FORMULAS.get(node.type)) is None:
        raise Refusal(node.name, "it has no translation for complex numbers")
    return [formula(*inputs, **keywords(formula, node))]


def _repeated(node: Any, inputs: Sequence[Value]) -> list[Value]:
    """The same operation on real tensors. It is translated later, like any other."""
    graph = node.graph
    copy = graph.make_node(
        node.type,
        [x.name for x in inputs],
        dict(node.attr),
        len(node.output),
        skip_conversion=False,
        op_name_scope=node.name,
        dtypes=[PART_TYPES.get(dtype, dtype) for dtype in node.output_dtypes],
        infer_shape_dtype=False,
    )
    for old, new in zip(node.output, copy.output, strict=True):
        graph.copy_shape(old, new)
    return [Value(graph, name, node.name) for name in copy.output]


def _product(node: Any, a: Complex, b: Complex) -> Complex:
    def times(x: Value, y: Value) -> Value:
        return _repeated(node, [x, y])[0]

    a = conjugate(a) if node.get_attr_value("adj_x") else a
    b = conjugate(b) if node.get_attr_value("adj_y") else b
    return Complex(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


@translates_complex("Conj")
def conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


@translates_complex("Complex")
def from_parts(real: Value, imag: Value) -> Complex:
    return Complex(real.apply("Expand", imag.sizes()), imag.apply("Expand", real.sizes()))


@translates_complex("Real", "TFL_REAL")
def real_part(z: Complex) -> Value:
    return z.real


@translates_complex("Imag", "TFL_IMAG")
def imaginary_part(z: Complex) -> Value:
    return z.imag


@translates_complex("Cast")
def cast(x: Complex | Value, *, to: int) -> Complex | Value:
    dtype = helper.tensor_dtype_to_np_dtype(PART_TYPES.get(to, to))
    if isinstance(x, Value):
        return Complex(x.cast(dtype), x.sizes().full(0, dtype))
    if to in PART_TYPES:
        return x.each(lambda part: part.cast(dtype))
    return x.real.cast(bool) | x.imag.cast(bool) if dtype == np.bool_ else x.real.cast(dtype)


@translates_complex("OnesLike")
def ones_like(z: Complex) -> Complex:
    return Complex(z.real.sizes().full(1, z.real.dtype), z.real.sizes().full(0, z.real.dtype))


@translates_complex("Equal")
def equal(a: Complex, b: Complex) -> Value:
    return a.real.equal(b.real) & a.imag.equal(b.imag)


@translates_complex("NotEqual")
def not_equal(a: Complex, b: Complex) -> Value:
    return ~equal(a, b)


@translates_complex("Mul")
def multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@translates_complex("Square")
def square(z: Complex) -> Complex:
    return multiply(z, z)


@translates_complex("RealDiv", "Div")
def divide(a: Complex, b: Complex) -> Complex:
    scale, b = _normalized(b)
    denominator = (b.real * b.real + b.imag * b.imag) * scale
    return multiply(a, conjugate(b)).each(lambda part: part / denominator)


@translates_complex("DivNoNan")
def divide_or_zero(a: Complex, b: Complex) -> Complex:
    usable = _is_nonzero(b)
    return divide(a, b.each(lambda part: usable.where(part, 1))).each(lambda part: usable.where(part, 0))


@translates_complex("Reciprocal", "Inv")
def reciprocal(z: Complex) -> Complex:
    return divide(ones_like(z), z)


@translates_complex("Sign")
def direction(z: Complex) -> Complex:
    length = _is_nonzero(z).where(magnitude(z), 1)
    return z.each(lambda part: part / length)


@translates_complex("Sqrt")
def square_root(z: Complex) -> Complex:
    """The smaller part is a quotient, since a difference would lose its digits."""
    larger = (magnitude(z) / 2 + abs(z.real) / 2).apply("Sqrt")
    smaller, is_left = abs(z.imag) / _is_nonzero(z).where(larger * 2, 1), z.real < 0
    height = is_left.where(larger, smaller)
    return Complex(is_left.where(smaller, larger), has_sign_bit(z.imag).where(-height, height))


@translates_complex("Log")
def logarithm(z: Complex) -> Complex:
    return Complex(magnitude(z).apply("Log"), angle(z))


@translates_complex("Pow")
def power(base: Complex, exponent: Complex) -> Complex:
    usable = _is_nonzero(base) | (exponent.real <= 0)
    base = Complex(usable.where(base.real, 1), base.imag)
    return exponential(multiply(exponent, logarithm(base))).each(lambda part: usable.where(part, 0))


@translates_complex("Exp")
def exponential(z: Complex) -> Complex:
    radius = z.real.apply("Exp")
    return Complex(radius * z.imag.apply("Cos"), radius * z.imag.apply("Sin"))


@translates_complex("Angle")
def angle(z: Complex) -> Value:
    return atan2(z.imag, z.real)


@translates_complex("ComplexAbs")
def magnitude(z: Complex) -> Value:
    if z.stacked is not None:  # taking the parts apart and scaling them would double a spectrogram's time
        return _root((z.stacked * z.stacked).apply("ReduceSum", [0], keepdims=0))
    scale, unit = _normalized(z)
    length = _root(unit.real * unit.real + unit.imag * unit.imag) * scale
    return (~(abs(z.real).equal(np.inf) | abs(z.imag).equal(np.inf))).where(length, np.inf)


def _root(squares: Value) -> Value:
    """A square root that 0 is kept out of, since the gradient is infinite there."""
    usable = ~squares.equal(0)
    return usable.where(usable.where(squares, 1).apply("Sqrt"), 0)


def _is_nonzero(z: Complex) -> Value:
    return ~(z.real.equal(0) & z.imag.equal(0))


def _normalized(z: Complex) -> tuple[Value, Complex]:
    """A scale, and the number over it, whose parts can be squared without leaving the type's range."""
    largest = abs(z.real).apply("Max", abs(z.imag))
    scale = (largest > 1e15).where(largest.constant(2.0**70, largest.dtype), 1)
    scale = (largest < 1e-15).where(largest.constant(2.0**-70, largest.dtype), scale)
    return scale, z.each(lambda part: part / scale)

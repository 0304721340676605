"""Nodes, and the one constructor that checks, folds and deduplicates them."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from onnxcl.errors import DeviceError, ModelError
from onnxcl.graph.dims import Dim, Expr, Shape, hint, product
from onnxcl.graph.dtypes import FLOAT16, FLOAT32, Data, DType, element, extremes, is_float, is_integer, widened
from onnxcl.graph.primitives import (
    Bitcast,
    Cast,
    Concat,
    Constant,
    Input,
    Iota,
    Map,
    Primitive,
    Rearrangement,
    Reduce,
    Spec,
    is_arithmetic,
)
from onnxcl.graph.views import Broadcast, Window

SMALL = 64  # elements: constants up to this size are compared by value, and may hold symbolic sizes
_LARGEST_EXPANSION = 4096  # elements: a larger broadcast or range is cheaper to compute in a kernel than to store
_LARGEST_GROWTH = 2**27  # elements: no larger constant is made from much smaller ones
_LARGEST_FOLD = 2**31  # elements: beyond this, folding never makes a constant larger than its largest input
MOST_AXES = 32  # as far as NumPy goes
MOST_ELEMENTS = 2**40  # even in a tensor that is never stored, since a kernel may have to go through it


@dataclass
class Scope:
    """The nodes made so far by one pass, and the ONNX nodes that the next ones come from."""

    origin: tuple[int, ...] = ()
    # `read(tensor, as_sizes)` gives a tensor's contents as a constant, which may be symbolic if `as_sizes`.
    read: Callable[[Any, bool], Any] | None = None
    keep: Callable[[Any], Any] | None = None  # see `Tensor.kept`
    updates: dict[Any, Any] = field(default_factory=dict)  # see `as_update`
    nodes: dict[tuple[Primitive, tuple[Any, ...]], Any] = field(default_factory=dict)


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def current_scope() -> Scope:
    return _scope.get() or Scope()


@contextmanager
def building() -> Iterator[Scope]:
    scope = Scope()
    token = _scope.set(scope)
    try:
        yield scope
    finally:
        _scope.reset(token)


@contextmanager
def coming_from(origin: tuple[int, ...]) -> Iterator[None]:
    """Credit the nodes made meanwhile to other ONNX nodes than the pass's current ones."""
    scope = current_scope()
    previous, scope.origin = scope.origin, origin
    try:
        yield
    finally:
        scope.origin = previous


class Node:
    """A primitive applied to other nodes. Immutable, and compared by identity."""

    __slots__ = ("dtype", "inputs", "op", "origin", "shape")

    def __init__(self, op: Primitive, inputs: tuple[Self, ...], spec: Spec, origin: tuple[int, ...]) -> None:
        self.op, self.inputs, self.origin = op, inputs, origin
        self.shape: Shape = spec.shape
        self.dtype: DType = spec.dtype

    @classmethod
    def make(cls, op: Primitive, *inputs: Self) -> Self:
        scope = current_scope()
        node: Self | None = scope.nodes.get((op, inputs))
        if node is None:
            spec = op.infer(*(x.spec for x in inputs))
            element(spec.dtype)  # refuses a type without kernels
            check_shape(spec.shape)
            node = scope.nodes[op, inputs] = cls._folded(op, inputs, spec) or cls(op, inputs, spec, scope.origin)
        return node

    @classmethod
    def of(cls, value: Data, dtype: DType) -> Self:
        """A constant. `value` may be an object array of sizes."""
        if value.dtype == object and any(isinstance(size, Expr) for size in value.flat):
            return cls.make(Constant(value, dtype, (value.shape, repr(value.tolist()))))
        element(dtype)
        try:
            value = value.astype(dtype, copy=False)
        except OverflowError:
            raise ModelError(f"{value.tolist()} does not fit the type {dtype}") from None
        return cls.make(Constant(value, dtype, (value.shape, value.tobytes()) if value.size <= SMALL else id(value)))

    @classmethod
    def _folded(cls, op: Primitive, inputs: tuple[Self, ...], spec: Spec) -> Self | None:
        """The result, if it is known now and worth keeping."""
        if isinstance(op, Constant):
            return None
        if isinstance(op, Input) and all(isinstance(size, Expr) or size > 0 for size in spec.shape):
            return None  # an empty cache shares its plan with longer ones
        read = [x for x in inputs if not (isinstance(op, Concat) and x.may_be_empty)]
        # These comparisons guard that a symbolic size is not zero, so no kernel ever meets an empty tensor.
        if 0 in spec.shape or any(0 in x.shape for x in read):
            filler = cls.of(np.full([1] * len(spec.shape), op.from_nothing(spec.dtype), spec.dtype), spec.dtype)
            if is_static(spec.shape) and hint(product(spec.shape)) <= _LARGEST_GROWTH:
                return cls.of(np.broadcast_to(filler.op.evaluate(), tuple(map(int, spec.shape))), spec.dtype)
            return cls(Broadcast(spec.shape), (filler,), spec, ())
        values = [x.op.value for x in inputs if isinstance(x.op, Constant)]
        if not op.folds or len(values) < len(inputs) or not is_static(vars(op).values()):
            return None
        if _grows_too_much(op, int(product(spec.shape)), [value.size for value in values]):
            return None
        if any(value.dtype == object for value in values):
            return cls._folded_sizes(op, inputs, values, spec)
        if spec.dtype == FLOAT16 and is_arithmetic(op):
            return cls._as_float16(apply(op, values, FLOAT32))
        return cls.of(apply(op, values, spec.dtype), spec.dtype)

    @classmethod
    def _folded_sizes(cls, op: Primitive, inputs: tuple[Self, ...], values: list[Data], spec: Spec) -> Self | None:
        """Folding where some of the inputs' `values` are symbolic sizes."""
        floats = [value for value, x in zip(values, inputs, strict=True) if is_float(x.dtype)]
        if product(spec.shape) > SMALL or (floats and isinstance(op, Map | Reduce)):
            return None
        numbers = [value for value in floats if value.dtype != object] + [np.asarray(getattr(op, "fill", 0))]
        if not all(np.isfinite(value).all() and (value % 1 == 0).all() for value in numbers):
            return None
        sizes = op.evaluate_sizes(*(np.asarray(np.frompyfunc(as_dim, 1, 1)(value), object) for value in values))
        if sizes is None:
            return None
        # Sizes are whole numbers of any length. What would wrap or round in the tensor's type is left to the device.
        low, high = extremes(spec.dtype) if is_integer(spec.dtype) else (-(2**24), 2**24)
        sizes = np.asarray(sizes, object)
        fits = all(max(int(low), 1 - 2**63) <= size <= min(int(high), 2**63 - 1) for size in sizes.flat)
        return cls.of(sizes, spec.dtype) if fits else None

    @classmethod
    def _as_float16(cls, value: Data) -> Self:
        """A float16 result that is known. It stays a float32 if it is out of a half's range."""
        with np.errstate(over="ignore"):
            halves = value.astype(FLOAT16)
        finite = np.isfinite(value)
        underflows = np.abs(value[finite]).max(initial=0) < np.finfo(FLOAT16).tiny and (halves != value)[finite].any()
        if not underflows and np.isfinite(halves[finite]).all():
            return cls.of(halves, FLOAT16)
        unrounded = Cast(FLOAT16, rounds=False)
        return cls(unrounded, (cls.of(value, FLOAT32),), Spec(value.shape, FLOAT16), current_scope().origin)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def may_be_empty(self) -> bool:
        """Whether it is an input that is empty in only some calls. Any reader but a `Concat` guards against that."""
        return isinstance(self.op, Input) and any(isinstance(x, Expr) and x.bounds[0] == 0 for x in self.shape)

    @property
    def value(self) -> Data | None:
        """The numbers in a constant; None for any other node, and for symbolic sizes."""
        return self.op.value if isinstance(self.op, Constant) and self.op.value.dtype != object else None

    def __repr__(self) -> str:
        return f"{type(self.op).__name__}: {self.dtype}{list(self.shape)}"


def _grows_too_much(op: Primitive, size: int, input_sizes: list[int]) -> bool:
    if isinstance(op, Broadcast | Iota | Window) and size > _LARGEST_EXPANSION:
        return True
    return size > _LARGEST_GROWTH and size > max(input_sizes) and size > min(2 * sum(input_sizes), _LARGEST_FOLD)


def apply(op: Primitive, values: Iterable[Data], dtype: DType) -> Data:
    """Run a primitive's NumPy rule."""
    with np.errstate(all="ignore"):
        keeps_bits = isinstance(op, Bitcast | Rearrangement)
        result = op.evaluate(*(x if keeps_bits else x.astype(widened(x.dtype), copy=False) for x in values))
        return np.asarray(result).astype(dtype, copy=False)


def check_shape(shape: Shape) -> None:
    """Refuse a shape beyond the limits. An empty tensor's other sizes count, as they still make strides and loops."""
    if len(shape) > MOST_AXES:
        raise ModelError(f"it needs a tensor of {len(shape)} axes, and the limit is {MOST_AXES}")
    if math.prod(hint(size) or 1 for size in shape) > MOST_ELEMENTS:
        sizes = tuple(map(hint, shape))
        raise DeviceError(f"a tensor of shape {sizes} is beyond any memory: the limit is 2⁴⁰ elements")


def as_dim(value: Any) -> Dim:
    if isinstance(value, Expr):
        return value
    try:
        return int(value)
    except (OverflowError, ValueError):
        raise ModelError(f"{value} is not a whole number") from None


def is_static(values: Iterable[object]) -> bool:
    return not any(isinstance(v, Expr) or (isinstance(v, tuple) and not is_static(v)) for v in values)

"""The vocabulary that lowerings and passes build graphs with: a node with NumPy-like methods."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from onnxcl.errors import ModelError
from onnxcl.graph.dims import Dim, Expr, Shape, ceil_div, product, same
from onnxcl.graph.dtypes import FLOAT16, INT64, Data, is_float, widened
from onnxcl.graph.node import Node, as_dim, current_scope
from onnxcl.graph.primitives import (
    Bitcast,
    Cast,
    Concat,
    Constant,
    Conv,
    Gather,
    Iota,
    Map,
    Marked,
    MatMul,
    Reduce,
    broadcast_shapes,
)
from onnxcl.graph.views import Broadcast, Pad, Permute, Reshape, Slice, View, Window

Operand: TypeAlias = "Tensor | float | Expr"  # a number takes the type of the tensor beside it
Axes: TypeAlias = int | Iterable[int] | None


class Tensor(Node):
    """`==` is identity, as for any node: compare elements with `equal`. Integer `/` rounds towards zero."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to our operators

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise("div", other, self)

    def __neg__(self) -> Tensor:
        return self.map("neg")

    def __abs__(self) -> Tensor:
        return self.map("abs")

    def __invert__(self) -> Tensor:
        return self.map("not")

    def __and__(self, other: Operand) -> Tensor:
        return elementwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return elementwise("or", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise("less_equal", other, self)

    def __matmul__(self, other: Tensor) -> Tensor:
        """NumPy's matmul, for ranks of 2 and more."""
        if min(self.rank, other.rank) < 2:
            raise ModelError(f"shapes {self.shape} and {other.shape} are not both matrices")
        batch = broadcast_shapes(self.shape[:-2], other.shape[:-2])
        return Tensor.make(MatMul(), *(x._aligned((*batch, *x.shape[-2:])) for x in (self, other)))

    @property
    def base(self) -> Tensor:
        """The tensor that this one is a view of, or itself."""
        x = self
        while isinstance(x.op, View):
            x = x.inputs[0]
        return x

    def equal(self, other: Operand) -> Tensor:
        return elementwise("equal", self, other)

    def map(self, function: str, *others: Operand) -> Tensor:
        """Apply a row of `FUNCTIONS`."""
        return elementwise(function, self, *others)

    def maximum(self, other: Operand) -> Tensor:
        return elementwise("max", self, other)

    def minimum(self, other: Operand) -> Tensor:
        return elementwise("min", self, other)

    def clip(self, low: Operand, high: Operand) -> Tensor:
        return self.maximum(low).minimum(high)

    def cast(self, dtype: DTypeLike, *, rounds: bool = False) -> Tensor:
        """A float16 overflows so easily that it is rounded only on request. Every other type always is."""
        dtype = np.dtype(dtype)
        return self if self.dtype == dtype else Tensor.make(Cast(dtype, rounds or dtype != FLOAT16), self)

    def bitcast(self, dtype: DTypeLike) -> Tensor:
        return self if self.dtype == np.dtype(dtype) else Tensor.make(Bitcast(np.dtype(dtype)), self)

    def stop_gradient(self) -> Tensor:
        is_variable = is_float(self.dtype) and not isinstance(self.op, Constant)
        return Tensor.make(Marked(stops=True), self) if is_variable else self

    def widen(self) -> Tensor:
        """A 16-bit float as float32, so that constants and stored intermediates keep their precision."""
        return self.cast(widened(self.dtype))

    def axis(self, axis: int, *, extra: int = 0) -> int:
        """`axis` counted from the front, in a tensor with `extra` more axes."""
        if not -(self.rank + extra) <= axis < self.rank + extra:
            raise ModelError(f"axis {axis} is out of range for shape {self.shape}")
        return int(axis) % (self.rank + extra)

    def reshape(self, shape: Iterable[Dim]) -> Tensor:
        shape = tuple(map(as_dim, shape))
        source = self.inputs[0] if isinstance(self.op, Reshape) else self
        return source if same(shape, source.shape) else Tensor.make(Reshape(shape), source)

    def permute(self, order: Iterable[int]) -> Tensor:
        order = tuple(order)
        if sorted(order) != list(range(self.rank)):
            raise ModelError(f"{list(order)} is not an order of the axes of shape {self.shape}")
        if isinstance(self.op, Permute):
            return self.inputs[0].permute(self.op.order[axis] for axis in order)
        moved = [axis for axis in order if not same(self.shape[axis], 1)]
        if moved == sorted(moved):
            return self.reshape(self.shape[axis] for axis in order)
        return Tensor.make(Permute(order), self)

    def move_axis(self, source: int, destination: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.permute(order)

    def broadcast_to(self, shape: Iterable[Dim]) -> Tensor:
        shape = tuple(map(as_dim, shape))
        x = self._aligned(shape)
        return x if same(x.shape, shape) else Tensor.make(Broadcast(shape), x)

    def slice(self, axis: int, start: Dim, size: Dim, step: int = 1) -> Tensor:
        """`size` elements from `start` on. They must all exist."""
        if same((start, size, step), (0, self.shape[self.axis(axis)], 1)):
            return self
        return Tensor.make(Slice(self.axis(axis), as_dim(start), as_dim(size), int(step)), self)

    def flip(self, axis: int) -> Tensor:
        size = self.shape[self.axis(axis)]
        return self if same(size, 1) or size == 0 else self.slice(axis, size - 1, size, -1)

    def pad(self, axis: int, before: Dim, after: Dim, fill: float = 0, *, step: int = 1) -> Tensor:
        """Surround an axis with `fill`, and set its elements `step` apart. A negative amount crops."""
        axis = self.axis(axis)
        grown = as_dim(max(before, 0)), as_dim(max(after, 0))
        x = self
        if not same((*grown, step), (0, 0, 1)):
            x = Tensor.make(Pad(axis, *grown, int(step), np.asarray(fill).astype(self.dtype).item()), self)
        front, back = grown[0] - before, grown[1] - after
        return x.slice(axis, front, x.shape[axis] - front - back)

    def pad_to_multiple(self, axis: int, multiple: int, fill: float = 0) -> Tensor:
        size = self.shape[self.axis(axis)]
        missing = ceil_div(size, multiple) * multiple - size
        return self if same(missing, 0) else Tensor.make(Pad(self.axis(axis), 0, missing, 1, fill), self)

    def window(self, axis: int, size: Dim, stride: int = 1, dilation: int = 1) -> Tensor:
        """Replace `axis` by two: each whole window, and the positions in it."""
        return Tensor.make(Window(self.axis(axis), as_dim(size), int(stride), int(dilation)), self)

    def windows(self, sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]) -> Tensor:
        """[N, *space, …] as a convolution sees it: [N, *places, *sizes, …]."""
        x, end = self, 2 * len(sizes) + 1
        for axis in reversed(range(len(sizes))):
            x = x.window(axis + 1, sizes[axis], strides[axis], dilations[axis])
        return x.permute([0, *range(1, end, 2), *range(2, end, 2), *range(end, x.rank)])

    def gather(self, axis: int, *indices: Tensor) -> Tensor:
        """`self[:, …, i, j, …]`, with the first index at `axis`."""
        shape = broadcast_shapes(*(index.shape for index in indices))
        return Tensor.make(Gather(self.axis(axis)), self, *(index._aligned(shape) for index in indices))

    def reduce(self, function: str, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Fold `axes` (None: all of them) with "add", "mul", "max" or "min"."""
        chosen = self._axes(axes)
        folded = tuple(axis for axis in chosen if not same(self.shape[axis], 1))
        x = Tensor.make(Reduce(function, folded), self) if folded else self
        return x if keepdims else x.reshape(size for axis, size in enumerate(x.shape) if axis not in chosen)

    def sum(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self.reduce("add", axes, keepdims=keepdims)

    def max(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self.reduce("max", axes, keepdims=keepdims)

    def min(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self.reduce("min", axes, keepdims=keepdims)

    def mean(self, axes: Axes = None, *, keepdims: bool = False) -> Tensor:
        chosen = self._axes(axes)
        total = self.widen().sum(chosen, keepdims=keepdims)
        return (total / product(self.shape[axis] for axis in chosen)).cast(self.dtype)

    def dims(self) -> list[Dim]:
        """The elements as sizes, which may be symbolic. If the device must compute them, the stage ends here."""
        return [as_dim(size) for size in self._known(as_sizes=True).flat]

    def kept(self) -> Tensor:
        """The same values. If a later `dims` ends the stage, they stay on the device and are not computed again."""
        keep = current_scope().keep
        result: Tensor = self if keep is None else keep(self)
        return result

    def numpy(self) -> Data:
        """The elements as numbers, for which the plan is then specialised."""
        value = self._known(as_sizes=False)
        if value.dtype != object:
            return value
        return np.array([int(x) for x in value.flat], self.dtype).reshape(value.shape)

    def ints(self) -> list[int]:
        return [int(as_dim(value)) for value in self.numpy().flat]

    def _known(self, *, as_sizes: bool) -> Data:
        read = current_scope().read
        op = self.op if read is None else read(self, as_sizes).op
        assert isinstance(op, Constant), "only a lowering can ask for contents"
        return op.value

    def _axes(self, axes: Axes) -> list[int]:
        if axes is None:
            return list(range(self.rank))
        return [self.axis(axes)] if isinstance(axes, int) else sorted({self.axis(axis) for axis in axes})

    def _aligned(self, shape: Shape) -> Tensor:
        """With the rank of `shape`, and a plain 1 wherever a symbolic size is about to be broadcast."""
        if self.rank > len(shape):
            raise ModelError(f"shape {self.shape} does not broadcast to {shape}")
        padded = (*[1] * (len(shape) - self.rank), *self.shape)
        return self.reshape(
            1 if isinstance(own, Expr) and own != wanted and own == 1 else own
            for own, wanted in zip(padded, shape, strict=True)
        )


def constant(value: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A number, an array, or (nested lists of) sizes, which are int64 unless `dtype` says otherwise."""
    array = np.asarray(value)
    if array.dtype == object and all(isinstance(size, int | Expr) for size in array.flat):
        return Tensor.of(array, INT64).cast(dtype or INT64)
    return Tensor.of(array, array.dtype if dtype is None else np.dtype(dtype))


def full(shape: Iterable[Dim], value: float, dtype: DTypeLike) -> Tensor:
    return constant(value, dtype).broadcast_to(shape)


def iota(size: Dim, dtype: DTypeLike = INT64) -> Tensor:
    return Tensor.make(Iota(as_dim(size), np.dtype(dtype)))


def elementwise(function: str, *operands: Operand) -> Tensor:
    values = operands[1:] if function == "where" else operands
    dtype = next(x.dtype for x in values if isinstance(x, Tensor))
    if not is_float(dtype) and any(isinstance(x, float) and x % 1 for x in values):
        raise ModelError(f"{function} of {dtype} values and a fraction is not defined")
    tensors = [x if isinstance(x, Tensor) else constant(x, dtype) for x in operands]
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return Tensor.make(Map(function), *(x._aligned(shape) if x.rank else x for x in tensors))


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    """At least one of the two choices is a tensor."""
    return elementwise("where", condition, yes, no)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = parts[0].axis(axis)
    # Empty parts are dropped. One of another rank stays, so that `Concat` reports it.
    kept = [x for x in parts if x.rank != parts[0].rank or x.may_be_empty or x.shape[axis] != 0] or parts[:1]
    return kept[0] if len(kept) == 1 else Tensor.make(Concat(axis), *kept)


def conv(x: Tensor, weights: Tensor, strides: Iterable[int], dilations: Iterable[int], groups: int = 1) -> Tensor:
    """See `Conv`: channels last, and `x` already padded."""
    return Tensor.make(Conv(tuple(strides), tuple(dilations), groups), x, weights)

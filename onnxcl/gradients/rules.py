"""The gradient rule of each primitive: from the cotangent `g` of a result `y`, that of one of its inputs."""

from collections.abc import Sequence
from functools import singledispatch

from onnxcl.gradients.products import image_gradient, summed_product
from onnxcl.gradients.scalars import DERIVATIVES
from onnxcl.graph.algorithms import scatter
from onnxcl.graph.dims import Dim, Shape, hint, product, same
from onnxcl.graph.dtypes import INT32
from onnxcl.graph.graph import is_in_loop
from onnxcl.graph.halves import RoundsCotangent, rounded
from onnxcl.graph.primitives import (
    Cast,
    Concat,
    Conv,
    Copy,
    Correlate,
    Gather,
    Map,
    Marked,
    MatMul,
    Primitive,
    Reduce,
    broadcast_shapes,
    replaced,
)
from onnxcl.graph.searches import RunningSum, Scatter
from onnxcl.graph.tensor import Tensor, full, iota, where
from onnxcl.graph.views import Broadcast, Pad, Permute, Reshape, Slice, View, Window, inverse

_FEW_COMPARISONS = 2**21  # up to here, comparing every index with every place beats the launches of a sort


def pull_back(y: Tensor, g: Tensor, position: int) -> tuple[Tensor, Tensor]:
    """The input at `position`, or a tensor that it is a view of, and its cotangent."""
    if isinstance(y.op, Conv) and position == 0:
        return image_gradient(y.op, y.inputs[0], y.inputs[1], g)
    if isinstance(y.op, Correlate) and position == 0:
        return image_gradient(y.op.conv, y.inputs[0], g, y.inputs[1])
    return y.inputs[position], _rule(y.op, y, g, position)


@singledispatch
def _rule(op: Primitive, y: Tensor, g: Tensor, position: int) -> Tensor:
    raise AssertionError(f"{op} has no gradient rule")


@_rule.register
def _unchanged(op: Cast | Copy | Reshape, y: Tensor, g: Tensor, position: int) -> Tensor:
    return g  # a cotangent takes the type and the shape of its tensor as it is stored


@_rule.register
def _marked(op: Marked, y: Tensor, g: Tensor, position: int) -> Tensor:
    return rounded(g, op.tag.half) if isinstance(op.tag, RoundsCotangent) else g


@_rule.register
def _map(op: Map, y: Tensor, g: Tensor, position: int) -> Tensor:
    derivative, x = DERIVATIVES[op.function][position], y.inputs[position]
    assert derivative is not None
    if op.function in ("add", "sub"):  # summing first spares the work, and lets equal sums merge
        g = unbroadcast(g, x.shape)
    return unbroadcast(derivative(g, y, *y.inputs), x.shape)


@_rule.register
def _broadcast(op: Broadcast, y: Tensor, g: Tensor, position: int) -> Tensor:
    return unbroadcast(g, y.inputs[0].shape)


def unbroadcast(g: Tensor, shape: Shape) -> Tensor:
    sizes = (*[1] * (g.rank - len(shape)), *shape)
    return g.sum((axis for axis, size in enumerate(sizes) if same(size, 1)), keepdims=True)


@_rule.register
def _permute(op: Permute, y: Tensor, g: Tensor, position: int) -> Tensor:
    return g.permute(inverse(op.order))


@_rule.register
def _slice(op: Slice, y: Tensor, g: Tensor, position: int) -> Tensor:
    start, reach = op.start, (op.size - 1) * abs(op.step) + 1
    if op.step < 0:
        g, start = g.flip(op.axis), start - reach + 1
    return g.pad(op.axis, start, y.inputs[0].shape[op.axis] - start - reach, step=abs(op.step))


@_rule.register
def _pad(op: Pad, y: Tensor, g: Tensor, position: int) -> Tensor:
    return g.slice(op.axis, op.before, y.inputs[0].shape[op.axis], op.step)


@_rule.register
def _window(op: Window, y: Tensor, g: Tensor, position: int) -> Tensor:
    """Each place gathers from the windows that saw it, so nothing is written twice."""
    shape, axis = y.inputs[0].shape, op.axis
    length, count = shape[axis], y.shape[axis]
    if op.dilation == 1 and op.size <= op.stride:
        tiled = g.pad(axis + 1, 0, op.stride - op.size).reshape(replaced(shape, axis, count * op.stride))
        return tiled.pad(axis, 0, length - count * op.stride)
    # Lay out a line for each tap. Reading them back as lines one dilation shorter shifts each tap into its place.
    longer = length + op.dilation
    lines = g.move_axis(axis + 1, axis).pad(axis + 1, 0, longer - (count - 1) * op.stride - 1, step=op.stride)
    joined = lines.reshape(replaced(shape, axis, op.size * longer)).slice(axis, 0, op.size * length)
    return joined.reshape(replaced(shape, axis, op.size, length)).sum(axis)


@_rule.register
def _concat(op: Concat, y: Tensor, g: Tensor, position: int) -> Tensor:
    start: Dim = sum(x.shape[op.axis] for x in y.inputs[:position])
    return g.slice(op.axis, start, y.inputs[position].shape[op.axis])


@_rule.register
def _reduce(op: Reduce, y: Tensor, g: Tensor, position: int) -> Tensor:
    (x,) = y.inputs
    if op.function == "add":
        return g.broadcast_to(x.shape)
    if op.function == "mul":
        zeros = x.equal(0).cast(INT32).sum(op.axes, keepdims=True)
        return g * _other_factors(x, _without_zeros(x).reduce("mul", op.axes, keepdims=True), zeros)
    hit = x.equal(y)
    if not _is_windows(x):
        return where(hit, g / hit.cast(g.dtype).widen().sum(op.axes, keepdims=True).cast(g.dtype), 0)
    # Pooling hands all of it to the first of equal values, as TensorFlow and PyTorch do.
    taps = [size if axis in op.axes else 1 for axis, size in enumerate(x.shape)]
    place = iota(product(taps), g.widen().dtype).reshape(taps)
    return where(place.equal(where(hit, place, product(taps)).min(op.axes, keepdims=True)), g, 0)


def _is_windows(x: Tensor) -> bool:
    while isinstance(x.op, View) and not isinstance(x.op, Window):
        (x,) = x.inputs
    return isinstance(x.op, Window)


def _without_zeros(x: Tensor) -> Tensor:
    return where(x.equal(0), 1, x)


def _other_factors(x: Tensor, nonzero_product: Tensor, zeros: Tensor) -> Tensor:
    return where(zeros.equal(x.equal(0).cast(INT32)), nonzero_product / _without_zeros(x), 0)


@_rule.register
def _matmul(op: MatMul, y: Tensor, g: Tensor, position: int) -> Tensor:
    a, b = y.inputs
    return summed_product(a, g, b.shape) if position == 1 else unbroadcast(g @ b.move_axis(-1, -2), a.shape)


@_rule.register
def _conv(op: Conv, y: Tensor, g: Tensor, position: int) -> Tensor:
    return Tensor.make(Correlate(op, y.inputs[1].shape), y.inputs[0], g)


@_rule.register
def _correlate(op: Correlate, y: Tensor, g: Tensor, position: int) -> Tensor:
    return Tensor.make(op.conv, y.inputs[0], g)


@_rule.register
def _gather(op: Gather, y: Tensor, g: Tensor, position: int) -> Tensor:
    return gather_gradient(g, y.inputs[0].shape, op.axis, y.inputs[1:])


def gather_gradient(g: Tensor, shape: Shape, axis: int, indices: Sequence[Tensor]) -> Tensor:
    """Zeros of `shape`, with `g` added where a gather from `axis` on would find it."""
    end, picked = axis + len(indices), broadcast_shapes(*(index.shape for index in indices))
    before, places, after = product(shape[:axis]), product(shape[axis:end]), product(shape[end:])
    picks = product(picked)
    rows = iota(places).reshape(shape[axis:end]).gather(0, *indices).reshape([picks])
    g = g.reshape((before, picks, after))
    if hint(places * g.size) <= _FEW_COMPARISONS or is_in_loop(g):
        hit = iota(places).reshape((places, 1, 1)).equal(rows.reshape((picks, 1)))
        return where(hit, g.reshape((before, 1, picks, after)), 0).sum(2).reshape(shape)
    zeros = full((places, before, after), 0, g.widen().dtype)
    return scatter(zeros, [rows], g.widen().move_axis(1, 0), "add").move_axis(0, 1).reshape(shape)


@_rule.register
def _running_sum(op: RunningSum, y: Tensor, g: Tensor, position: int) -> Tensor:
    return Tensor.make(op, g.flip(1)).flip(1)


@_rule.register
def _scatter(op: Scatter, y: Tensor, g: Tensor, position: int) -> Tensor:
    x, rows, updates = y.inputs

    def folded(function: str | None, start: Tensor, values: Tensor) -> Tensor:
        return Tensor.make(Scatter(function), start, rows, values)

    def seen(values: Tensor) -> Tensor:
        """Values of the result's shape, lined up with the input that is being differentiated."""
        return values.gather(0, rows) if for_updates else values

    own, for_updates = y.inputs[position], position != 0
    if op.function == "add":
        return seen(g)
    if op.function == "mul":
        zeros = folded("add", x.equal(0).cast(INT32), updates.equal(0).cast(INT32))
        rest = folded("mul", _without_zeros(x), _without_zeros(updates))
        return seen(g) * _other_factors(own, seen(rest), seen(zeros))
    if op.function is None:
        numbers = iota(rows.size, INT32).reshape((rows.size, 1))
        winner = folded(None, full((x.shape[0], 1), -1, INT32), numbers)
        return where(seen(winner).equal(numbers if for_updates else -1), seen(g), 0)
    ties = folded("add", x.equal(y).cast(g.dtype), updates.equal(y.gather(0, rows)).cast(g.dtype))
    return where(own.equal(seen(y)), seen(g / ties), 0)

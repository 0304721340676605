"""Bring the graph into the forms that the templates take: pick tiles, pack weights, and copy where a copy is needed."""

from __future__ import annotations

import math

from onnxcl.codegen.contraction import Contract, find_run
from onnxcl.codegen.tiles import Problem, choose_tile
from onnxcl.graph.dims import Dim, ceil_div, hint, product, same
from onnxcl.graph.dtypes import FLOAT32, widened
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Concat, Constant, Conv, Copy, Input, MatMul, Reduce, broadcast_shapes
from onnxcl.graph.tensor import Tensor, concat
from onnxcl.graph.views import Pad, View
from onnxcl.plan.target import Target

_CONCAT_PARTS = 16  # a kernel's arguments are limited
_SHORT_RUN = 8  # channels; with fewer, a tap has too little work to pay for its address
_LONG_SUM = 16384  # elements; a longer sum loses accuracy in one accumulator
_VIEW_DEPTH = 24  # views that a contraction sees through


def lay_out(graph: Graph, target: Target) -> Graph:
    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        op = node.op
        if isinstance(op, MatMul):
            return _matmul(*(x.widen() for x in inputs), target=target).reshape(node.shape).cast(node.dtype)
        if isinstance(op, Conv):
            return _conv(op, *(x.widen() for x in inputs), target=target).reshape(node.shape).cast(node.dtype)
        if isinstance(op, Reduce):
            return _reduce(op, inputs[0])
        if isinstance(op, Concat):
            while len(inputs) > _CONCAT_PARTS:
                inputs = [concat(inputs[i : i + _CONCAT_PARTS], op.axis) for i in range(0, len(inputs), _CONCAT_PARTS)]
            return concat(inputs, op.axis)
        return None

    # Each output is written by a kernel, into a buffer of its own.
    outputs: dict[str, Tensor] = {}
    taken: set[Tensor] = set()
    for name, x in graph.rewrite(rule).outputs.items():
        if x in taken or isinstance(x.op, Input | Constant):
            x = Tensor(Copy(name), (x,), x.spec, x.origin)
        taken.add(x)
        outputs[name] = x
    return Graph(outputs)


def _matmul(a: Tensor, b: Tensor, *, target: Target) -> Tensor:
    (rows, run), columns = a.shape[-2:], b.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count: Dim = product(batch)
    if same(product(b.shape[:-2]), 1):
        count, rows = 1, count * rows
    else:
        b = b.broadcast_to((*batch, run, columns))
    a = a.broadcast_to((*batch, *a.shape[-2:]))
    b = b.reshape((count, 1, run, columns))
    if not _is_tiled(rows, b, target):
        left = a.reshape((count, rows, run, 1))
        return _reduce(Reduce("add", (2,)), left * b)
    left = a.reshape((count, rows, 1, run))
    return _contract(left if _is_addressable(left) else _stored(a).reshape(left.shape), b, target)


def _conv(op: Conv, x: Tensor, weights: Tensor, *, target: Target) -> Tensor:
    *kernel, run, features = weights.shape
    taps, columns = product(kernel), features // op.groups

    def windows(image: Tensor) -> Tensor:
        """[N, *space, *kernel, C]"""
        for axis in reversed(range(len(kernel))):
            image = image.window(axis + 1, kernel[axis], op.strides[axis], op.dilations[axis])
        last = image.rank - 1
        return image.permute([0, *range(1, last, 2), *range(2, last, 2), last])

    patches = windows(x)
    places = patches.shape[: 1 + len(kernel)]
    rows = product(places)
    right = weights.reshape((taps, run, op.groups, columns)).permute((2, 0, 1, 3))
    if (op.groups > 1 and same(run, 1)) or not _is_tiled(rows, right, target):
        terms = patches.reshape((*places, *kernel, op.groups, run, 1))
        terms = terms * weights.reshape((*kernel, run, op.groups, columns)).move_axis(-2, -3)
        axes = (*range(len(places), len(places) + len(kernel)), terms.rank - 2)
        return _reduce(Reduce("add", axes), terms)

    def by_group(patches: Tensor) -> Tensor:
        return patches.reshape((rows, taps, op.groups, run)).permute((2, 0, 1, 3))

    left = by_group(patches)
    if op.groups == 1 and op.dilations[-1] == 1 and hint(run) < _SHORT_RUN and hint(kernel[-1]) > 1:
        # With its padding stored, a whole row of a window is one run.
        shape = (product(kernel[:-1]), kernel[-1] * run)
        left, right = windows(_stored(x)).reshape((1, rows, *shape)), right.reshape((1, *shape, columns))
    elif not _is_addressable(left):
        left = by_group(windows(_stored(x)))
    result = _contract(left if _is_addressable(left) else _stored(left), right, target)
    return result.permute((1, 0, 2))


def _is_tiled(rows: Dim, right: Tensor, target: Target) -> bool:
    """Whether a product earns a tile. The rest are sums of elementwise products, which suit every type."""
    if widened(right.dtype) != FLOAT32 or (isinstance(right.shape[-1], int) and right.shape[-1] < 4):
        return False
    # A matrix-vector product reads each weight once, so packing pays only if it is done beforehand, and on a CPU.
    return not (isinstance(rows, int) and rows < 4) or (right.value is not None and target.skeleton == "cpu")


def _contract(left: Tensor, right: Tensor, target: Target) -> Tensor:
    """[batch, rows, taps, run] by [batch, taps, run, columns]."""
    batch, taps, run, columns = right.shape
    tile = choose_tile(Problem(*map(hint, (batch, left.shape[1], columns, taps, run))), target)
    left, right = _filled(left, 3, tile.depth), _filled(_filled(right, 2, tile.depth), 3, tile.columns)
    panels = right.reshape((*right.shape[:3], ceil_div(columns, tile.columns), tile.columns))
    return Tensor.make(Contract(tile, columns), left, _stored(panels.permute((0, 3, 1, 2, 4))))


def _reduce(op: Reduce, x: Tensor) -> Tensor:
    """A long reduction goes in two steps, for accuracy and so that few rows still fill the device."""
    length = hint(product(x.shape[axis] for axis in op.axes))
    if length > _LONG_SUM:
        longest = max(op.axes, key=lambda axis: hint(x.shape[axis]))
        part = min(1 << math.isqrt(length).bit_length(), hint(x.shape[longest]))
        shape = tuple(1 if axis in op.axes else size for axis, size in enumerate(x.shape))
        if part < hint(x.shape[longest]):
            x = _filled(x, longest, part, op.from_nothing(x.dtype))
            split = x.reshape((*x.shape[:longest], x.shape[longest] // part, part, *x.shape[longest + 1 :]))
            first = [longest + 1, *(axis + 1 for axis in op.axes if axis > longest)]
            partial = split.widen().reduce(op.function, first, keepdims=True)
            rest = [axis for axis in op.axes if axis <= longest]
        else:
            partial, rest = x.widen().reduce(op.function, op.axes[1:], keepdims=True), list(op.axes[:1])
        return partial.reduce(op.function, rest, keepdims=True).reshape(shape).cast(x.dtype)
    return x.reduce(op.function, op.axes, keepdims=True)


def _filled(x: Tensor, axis: int, multiple: int, fill: float = 0) -> Tensor:
    """`x` padded to a multiple along `axis`. Built directly, since `pad` would guard the sign of the amount."""
    missing = ceil_div(x.shape[axis], multiple) * multiple - x.shape[axis]
    return x if same(missing, 0) else Tensor.make(Pad(axis, 0, missing, 1, fill), x)


def _is_addressable(left: Tensor) -> bool:
    node, depth = left, 0
    while isinstance(node.op, View):
        node, depth = node.inputs[0], depth + 1
    return depth <= _VIEW_DEPTH and find_run(left) is not None


def _stored(x: Tensor) -> Tensor:
    return Tensor.make(Copy(), x) if isinstance(x.op, View) else x

"""Sharding propagation: which tensors of a graph can be computed for some of the batch's rows without the others.

Whatever has no rule here needs the whole batch. So a missing rule costs time, and never changes a result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import singledispatch
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxcl.graph.dims import Dim, Shape, divide, product, same
from onnxcl.graph.primitives import (
    Bitcast,
    Cast,
    Concat,
    Conv,
    Copy,
    Gather,
    Input,
    Iota,
    Map,
    Marked,
    MatMul,
    Primitive,
    Reduce,
    replaced,
)
from onnxcl.graph.recurrence import Carried, InLoop, Next, Outcome, Start, loops_of
from onnxcl.graph.searches import RunningSum, Sort
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Broadcast, Pad, Permute, Reshape, Slice, Window


class Layout(NamedTuple):
    """Along `axis`, each of the batch's `rows` has `run` adjacent elements. That may repeat, as if time-major."""

    rows: Dim
    axis: int
    run: Dim

    def fits(self, size: Dim) -> bool:
        return _is_multiple(size, self.rows * self.run)

    def on(self, axis: int) -> Layout:
        return self._replace(axis=axis)


# For each input of a node, the layout in which a shard of the result reads it, or None where it reads all of it.
Operands: TypeAlias = list[Layout | None]


class Sharding:
    """Each node is sharded by a layout, or needs the whole batch, or else is the same for every shard."""

    def __init__(
        self,
        nodes: Sequence[Tensor],
        rows: Dim,
        batch: Collection[str],
        withheld: Collection[str],
        is_local: Callable[[Tensor], bool],
    ) -> None:
        """Of the inputs, those in `batch` have `rows` along their first axis, and no shard may read the `withheld`.

        For a sum over the rows that `is_local`, a shard uses an estimate from its own rows.
        """
        self.nodes = nodes  # first, so that pickle meets each node after its inputs, and does not recurse
        self.rows, self.batch = rows, frozenset(batch)
        self.in_loops = {*loops_of(nodes), *(x for x in nodes if isinstance(x.op, Start))}
        self.layouts: dict[Tensor, Layout] = {}
        self.sums: set[Tensor] = set()  # sums over the rows, to which each shard adds its part
        self.coupled: dict[Tensor, Tensor] = {}  # what needs the whole batch, with the node where that began
        self._slots: dict[tuple[int, int], Layout] = {}  # of the values that loops carry
        known = -1
        while known < len(self._slots):  # a loop's first value learns its layout from the later ones
            known, self.layouts, self.sums, self.coupled = len(self._slots), {}, set(), {}
            for node in nodes:
                if isinstance(node.op, Input) and node.op.name in batch:
                    self.layouts[node] = Layout(rows, 0, 1)
                elif isinstance(node.op, Input) and node.op.name in withheld:
                    self.coupled[node] = node
                else:
                    self._place(node, is_local)
        self.has_local_sums = any(x not in self.coupled for x in self.sums)

    def operands(self, node: Tensor, layout: Layout | None) -> Operands | None:
        """The layouts in which `node` reads its inputs. None if it can only be computed whole and then sliced."""
        if layout is not None and node not in self.layouts:
            return None if isinstance(node.op, InLoop) else _operands(node.op, node, layout)
        if layout is None or isinstance(node.op, Input | Outcome):
            return [self.layouts.get(x) for x in node.inputs]
        return _operands(node.op, node, layout)

    def _place(self, node: Tensor, is_local: Callable[[Tensor], bool]) -> None:
        op, given = node.op, [self.layouts.get(x) for x in node.inputs]
        first = next(filter(None, given), None)
        if causes := [self.coupled[x] for x in node.inputs if x in self.coupled]:
            self.coupled[node] = causes[0]
        elif isinstance(op, Outcome):
            if layout := given[op.number]:
                self.layouts[node] = layout.on(layout.axis + 1) if op.kept else layout
        elif isinstance(op, Start | Next):
            if first:
                self._slots.setdefault((op.loop, op.number), first)
            if layout := self._slots.get((op.loop, op.number)):
                self._choose(node, given, [layout])
        elif first and isinstance(op, Reduce) and op.function == "add" and first.axis in op.axes:
            if node not in self.in_loops:
                self.sums.add(node)
            if node in self.in_loops or not is_local(node):
                self.coupled[node] = node
        elif first and isinstance(op, Reshape):
            self._choose(node, given, _reshaped(first, node.inputs[0].shape, node.shape))
        elif first:
            self._choose(node, given, [first.on(axis) for axis in range(node.rank)])

    def _choose(self, node: Tensor, given: Operands, candidates: Sequence[Layout]) -> None:
        for layout in candidates:
            wanted = _operands(node.op, node, layout) if layout.fits(node.shape[layout.axis]) else None
            if wanted and all(a is None or (b and same(a, b)) for a, b in zip(given, wanted, strict=True)):
                self.layouts[node] = layout
                return
        self.coupled[node] = node


@singledispatch
def _operands(op: Primitive, node: Tensor, layout: Layout) -> Operands | None:
    """None if a shard of `node` is not the same primitive of its inputs' shards."""
    return None


@_operands.register
def _elementwise(
    op: Map | Cast | Bitcast | Copy | Marked | Carried | Broadcast, node: Tensor, layout: Layout
) -> Operands | None:
    return _broadcast(node.inputs, layout, node.shape[layout.axis])


def _broadcast(inputs: Sequence[Tensor], layout: Layout, size: Dim) -> Operands | None:
    sizes = [x.shape[layout.axis] if x.rank else 1 for x in inputs]
    if not all(same(own, 1) or same(own, size) for own in sizes):
        return None
    return [None if same(own, 1) else layout for own in sizes]


@_operands.register
def _permute(op: Permute, node: Tensor, layout: Layout) -> Operands | None:
    return [layout.on(op.order[layout.axis])]


@_operands.register
def _reshape(op: Reshape, node: Tensor, layout: Layout) -> Operands | None:
    return [*_reshaped(layout, node.shape, node.inputs[0].shape)] or None


def _reshaped(layout: Layout, before: Shape, after: Shape) -> list[Layout]:
    """The one layout of the same elements in another shape, or none if the rows are spread over two axes."""
    stride = layout.run * product(before[layout.axis + 1 :])
    for axis, size in enumerate(after):
        run, rest = divide(stride, product(after[axis + 1 :]))
        found = Layout(layout.rows, axis, run)
        if same(rest, 0) and found.fits(size):
            return [found]
    return []


@_operands.register
def _concat(op: Concat, node: Tensor, layout: Layout) -> Operands | None:
    return [layout] * len(node.inputs) if all(layout.fits(x.shape[layout.axis]) for x in node.inputs) else None


@_operands.register
def _slice(op: Slice, node: Tensor, layout: Layout) -> Operands | None:
    is_aligned = op.step == 1 and layout.fits(op.start) and layout.fits(node.inputs[0].shape[op.axis])
    return [layout] if op.axis != layout.axis or is_aligned else None


@_operands.register
def _pad(op: Pad, node: Tensor, layout: Layout) -> Operands | None:
    return [layout] if op.axis != layout.axis else None


@_operands.register
def _window(op: Window, node: Tensor, layout: Layout) -> Operands | None:
    if layout.axis in (op.axis, op.axis + 1):
        return None
    return [layout if layout.axis < op.axis else layout.on(layout.axis - 1)]


@_operands.register
def _reduce(op: Reduce, node: Tensor, layout: Layout) -> Operands | None:
    return [layout] if layout.axis not in op.axes else None


@_operands.register
def _running_sum(op: RunningSum, node: Tensor, layout: Layout) -> Operands | None:
    return [layout] if layout.axis != 1 else None


@_operands.register
def _first_axis(op: Conv | Sort, node: Tensor, layout: Layout) -> Operands | None:
    return [layout, None][: len(node.inputs)] if layout.axis == 0 else None


@_operands.register
def _matmul(op: MatMul, node: Tensor, layout: Layout) -> Operands | None:
    if layout.axis == node.rank - 1:
        return [None, layout]
    if layout.axis == node.rank - 2:
        return [layout, None]
    return _broadcast(node.inputs, layout, node.shape[layout.axis])


@_operands.register
def _gather(op: Gather, node: Tensor, layout: Layout) -> Operands | None:
    x, *indices = node.inputs
    picked, place = node.rank - x.rank + len(indices), layout.axis - op.axis
    if not 0 <= place < picked:
        return [layout if place < 0 else layout.on(layout.axis - node.rank + x.rank), *[None] * len(indices)]
    size = node.shape[layout.axis]
    wanted = _broadcast(indices, layout.on(place), size)
    if wanted is None:
        return None
    for axis, index in enumerate(indices, op.axis):
        if same(x.shape[axis], size) and _counts_along(index, place, size):  # so each row picks from itself
            return [layout.on(axis), *wanted]
    return [None, *wanted]


def _counts_along(index: Tensor, axis: int, size: Dim) -> bool:
    if not same(index.shape, replaced((1,) * index.rank, axis, size)):
        return False
    line = index.inputs[0] if isinstance(index.op, Reshape) else index
    if line.value is not None:
        return np.array_equal(line.value.ravel(), np.arange(line.value.size))
    return isinstance(line.op, Iota)


def _is_multiple(size: Dim, factor: Dim) -> bool:
    return same(divide(size, factor)[1], 0)

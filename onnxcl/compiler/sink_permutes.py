"""Push permutes towards the outputs, where they meet and cancel.

ONNX is channels-first and our convolutions are channels-last, so each arrives wrapped in a pair of permutes. Once those
have sunk, a whole network runs channels-last.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from onnxcl.graph.dims import Shape, hint, same
from onnxcl.graph.graph import Graph
from onnxcl.graph.indexing import axis_groups
from onnxcl.graph.primitives import Bitcast, Cast, Concat, Gather, Map, Marked, Reduce
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import AxisView, Broadcast, Permute, Reshape, inverse


class Permuted(NamedTuple):
    """`source.permute(order)`, not yet built."""

    source: Tensor
    order: tuple[int, ...]

    @classmethod
    def plain(cls, x: Tensor) -> Permuted:
        return cls(x, tuple(range(x.rank)))

    def built(self) -> Tensor:
        return self.source.permute(self.order)

    def stored_as(self, order: tuple[int, ...]) -> Tensor:
        """The tensor that gives this one when permuted by `order`."""
        return self.source.permute(self.order[axis] for axis in inverse(order)) if self.order else self.source


def sink_permutes(graph: Graph) -> Graph:
    return graph.sweep(_sink, Permuted.built)


def _sink(node: Tensor, inputs: list[Permuted]) -> Permuted:
    op = node.op
    if not inputs:
        return Permuted.plain(Tensor.make(op))
    x, order = inputs[0]
    if isinstance(op, Permute):
        return Permuted(x, tuple(order[axis] for axis in op.order))
    if isinstance(op, Map | Cast | Bitcast | Marked | Concat):
        # The largest input decides, and the first of equals. A constant takes any order for free.
        order = max(inputs, key=lambda x: (len(x.order), x.source.value is None, hint(x.source.size))).order
        moved = Concat(order[op.axis]) if isinstance(op, Concat) else op
        return Permuted(Tensor.make(moved, *(x.stored_as(order) for x in inputs)), order)
    if isinstance(op, Reduce):
        return Permuted(x.reduce(op.function, (order[axis] for axis in op.axes), keepdims=True), order)
    if isinstance(op, Broadcast):
        return Permuted(x.broadcast_to(op.shape[axis] for axis in inverse(order)), order)
    if isinstance(op, AxisView) or (isinstance(op, Gather) and len(inputs) == 2):
        axis = order[op.axis]
        result = Tensor.make(replace(op, axis=axis), x, *(index.built() for index in inputs[1:]))
        grown = result.rank - x.rank
        new_order: list[int] = []
        for a in order:
            if a == axis:
                new_order += range(a, a + grown + 1)
            else:
                new_order.append(a + grown if a > axis else a)
        return Permuted(result, tuple(new_order))
    if isinstance(op, Reshape):
        if (after := _order_after_reshape(node.inputs[0].shape, order, op.shape)) is not None:
            return Permuted(x.reshape(op.shape[axis] for axis in inverse(after)), after)
        return Permuted.plain(inputs[0].built().reshape(op.shape))
    return Permuted.plain(Tensor.make(op, *(x.built() for x in inputs)))


def _order_after_reshape(shape: Shape, order: tuple[int, ...], new_shape: Shape) -> tuple[int, ...] | None:
    """A reshape commutes with a permute if the axes that it merges are neighbours in memory too."""
    groups = axis_groups(shape, new_shape)
    if not all(old for old, _ in groups) or any(same(size, 0) for size in shape):
        return None
    groups.sort(key=lambda group: order[group[0][0]])
    stored = [order[axis] for old, _ in groups for axis in old]
    if stored != sorted(stored):
        return None
    moved = [axis for _, new in groups for axis in new]
    places = dict(zip(moved, sorted(moved), strict=True))
    return tuple(places.get(axis, axis) for axis in range(len(new_shape)))

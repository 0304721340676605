"""Handing cotangents back from each node to its inputs."""

from collections.abc import Iterable

from onnxcl.gradients.rules import pull_back
from onnxcl.gradients.scalars import DERIVATIVES
from onnxcl.gradients.shortcuts import shortcut
from onnxcl.graph.dtypes import is_float
from onnxcl.graph.primitives import Bitcast, Map, Marked
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Broadcast


def is_differentiable(node: Tensor) -> bool:
    op = node.op
    if not is_float(node.dtype) or isinstance(op, Bitcast) or op == Marked(stops=True):
        return False
    return not isinstance(op, Map) or op.function in DERIVATIVES


def active_nodes(xs: Iterable[Tensor], nodes: Iterable[Tensor]) -> set[Tensor]:
    """`xs`, and those of `nodes` that depend on them differentiably."""
    active = set(xs)
    for node in nodes:
        if is_differentiable(node) and not active.isdisjoint(node.inputs):
            active.add(node)
    return active


def _sum(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, with one explicit broadcast left to the addition, which can then fuse with the reduction before it."""
    if isinstance(a.op, Broadcast):
        a, b = b, a
    if isinstance(b.op, Broadcast) and not isinstance(a.op, Broadcast):
        (b,) = b.inputs
    return a + b


class Cotangents:
    """For each tensor that is `active`, the sum of what its readers have handed back so far."""

    def __init__(self, active: set[Tensor]) -> None:
        self.active = active
        self.sums: dict[Tensor, Tensor] = {}

    def add(self, x: Tensor, g: Tensor) -> None:
        if x in self.active:
            g = g.cast(x.dtype).reshape(x.shape)
            self.sums[x] = _sum(self.sums[x], g) if x in self.sums else g

    def take(self, x: Tensor) -> Tensor | None:
        return self.sums.pop(x, None)

    def pass_through(self, y: Tensor) -> None:
        if (g := self.take(y)) is None:
            return
        if found := shortcut(y, g):
            self.add(*found)
            return
        for position, x in enumerate(y.inputs):
            if x in self.active:
                self.pull(y, g, position)

    def pull(self, y: Tensor, g: Tensor, position: int) -> None:
        self.add(*pull_back(y, g, position))

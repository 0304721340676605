"""Spare a gather its checks where the indices cannot be out of range, whatever the data."""

from dataclasses import replace

from onnxcl.graph.dims import Dim, proven
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import as_dim
from onnxcl.graph.primitives import Constant, Gather, Iota, Map
from onnxcl.graph.recurrence import Iteration
from onnxcl.graph.searches import Compact, Sort
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.views import Pad, View

_DEPTH = 8  # nodes that are looked through


def trust_indices(graph: Graph) -> Graph:
    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if isinstance(node.op, Gather) and is_safe(node):
            return Tensor.make(replace(node.op, is_safe=True), *inputs)
        return None

    return graph.rewrite(rule) if any(isinstance(node.op, Gather) for node in graph.nodes) else graph


def is_safe(gather: Tensor) -> bool:
    assert isinstance(gather.op, Gather)
    pairs = zip(gather.inputs[1:], gather.inputs[0].shape[gather.op.axis :], strict=False)
    return all(_is_within(x, 0, 1, _DEPTH) and _is_within(x, size - 1, -1, _DEPTH) for x, size in pairs)


def _is_within(x: Tensor, bound: Dim, sign: int, depth: int) -> bool:
    """Whether every element is surely at least `bound`, or with a negative `sign` at most that."""
    op = x.op
    if isinstance(op, Constant):
        values = op.value.flat if x.value is None else [x.value.min(), x.value.max()]
        return all(proven(sign * (as_dim(value) - bound)) for value in values)
    if ends := _ends(x):
        least, greatest = ends
        return proven(least - bound if sign > 0 else bound - greatest)
    if depth and op in (Map("max"), Map("min")):
        found = (_is_within(part, bound, sign, depth - 1) for part in x.inputs)
        return any(found) if (op == Map("max")) == (sign > 0) else all(found)
    is_rearranged = isinstance(op, View | Gather) and not isinstance(op, Pad)
    return bool(depth) and is_rearranged and _is_within(x.inputs[0], bound, sign, depth - 1)


def _ends(x: Tensor) -> tuple[Dim, Dim] | None:
    if x.dtype.itemsize < 4:  # a count may wrap around in those
        return None
    match x.op:
        case Iota(size=count) | Iteration(iterations=count):
            return (0, count - 1) if x.dtype.itemsize == 8 or count < 2**31 else None
        case Sort(drops=False) | Compact():
            return 0, x.inputs[0].shape[-1] - 1
    return None

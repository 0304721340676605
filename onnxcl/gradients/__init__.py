"""Reverse-mode differentiation of the primitive graph, and so of every operator that is built from it."""

from collections.abc import Sequence

from onnxcl.gradients.loops import through_loop, with_histories
from onnxcl.gradients.sweep import Cotangents, active_nodes, is_differentiable
from onnxcl.graph.graph import ancestors, in_order
from onnxcl.graph.node import coming_from
from onnxcl.graph.primitives import Marked
from onnxcl.graph.recurrence import Outcome
from onnxcl.graph.tensor import Tensor, full

__all__ = ["gradients", "obstacle", "with_histories"]


def gradients(y: Tensor, xs: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of the sum of `y` for each of `xs`, which are inputs or `Marked`. None where there is no path.

    A loop runs once more for this, unless `y` came from `with_histories`.
    """
    (y,) = with_histories([y])
    nodes = ancestors([y])
    cotangents = Cotangents(active_nodes(xs, nodes))
    cotangents.add(y, full(y.shape, 1, y.dtype))
    outcomes: dict[int, list[Tensor]] = {}
    for node in nodes:
        if isinstance(node.op, Outcome):
            outcomes.setdefault(node.op.loop, []).append(node)
    leaves = set(xs)
    for node in reversed(nodes):
        with coming_from(node.origin):
            if not isinstance(node.op, Outcome):
                if node not in leaves:
                    cotangents.pass_through(node)
            elif node is outcomes[node.op.loop][0]:  # by now every reader of the loop has been visited
                through_loop(outcomes[node.op.loop], cotangents)
    return [cotangents.take(x) for x in xs]


def obstacle(y: Tensor, x: Tensor) -> Tensor | None:
    """For an `x` that `gradients` found no path to: a node without a gradient through which it still affects `y`."""
    nodes = in_order([y], lambda node: () if node.op == Marked(stops=True) else node.inputs)
    active = active_nodes([x], nodes)
    return next((node for node in nodes if active.intersection(node.inputs) and not is_differentiable(node)), None)

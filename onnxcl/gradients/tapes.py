"""The gradients that a traced program asks for in the middle of its own arithmetic, each by a tape of its own."""

from collections.abc import Callable
from typing import NamedTuple

from onnxcl.gradients import gradients, with_histories
from onnxcl.graph.graph import Graph, ancestors
from onnxcl.graph.node import building
from onnxcl.graph.primitives import Marked
from onnxcl.graph.tensor import Tensor, full


class Watched(NamedTuple):
    """The tag of a value as it enters a tape. The tape's gradient goes back no further."""

    tape: int
    number: int


class Deferred(NamedTuple):
    """The tag of a gradient that `resolve` is to compute. Its inputs are the watched value and the target."""

    of: Watched


def tag_of(x: Tensor) -> object:
    return x.op.tag if isinstance(x.op, Marked) else None


def tape_gradients(target: Tensor, tape: int) -> dict[Watched, Tensor]:
    """For each value that the tape watches, if there is a path from it."""
    (target,) = with_histories([target])  # first, since it makes the nodes after a loop anew
    watched = {tag: x for x in ancestors([target]) if isinstance(tag := tag_of(x), Watched) and tag.tape == tape}
    found = gradients(target, list(watched.values()))
    return {tag: gradient for tag, gradient in zip(watched, found, strict=True) if gradient is not None}


def resolve(graph: Graph, unconnected: Callable[[Tensor, Tensor], None]) -> Graph:
    """With each deferred gradient computed. One without a path is zero, after a call of `unconnected(target, x)`."""
    tapes: dict[int, dict[Watched, Tensor]] = {}

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if not isinstance(tag := tag_of(node), Deferred):
            return None
        x, target = inputs
        if tag.of.tape not in tapes:
            tapes[tag.of.tape] = tape_gradients(target, tag.of.tape)
        if tag.of not in tapes[tag.of.tape]:
            unconnected(target, x)
        return tapes[tag.of.tape].get(tag.of) or full(x.shape, 0, x.dtype)

    if not any(isinstance(tag_of(node), Deferred) for node in graph.nodes):
        return graph
    with building():
        graph = Graph(dict(zip(graph.outputs, with_histories(list(graph.outputs.values())), strict=True)))
    return graph.rewrite(rule)

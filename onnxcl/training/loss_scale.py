"""Dynamic loss scaling, which keeps cotangents within the range of a float16.

A step whose gradients overflow changes nothing but the scale, which it halves. Many steps without that double it.
"""

import math
from collections.abc import Collection

import numpy as np

from onnxcl.gradients.tapes import Deferred, tag_of
from onnxcl.graph.dtypes import FLOAT32, INT32, Data
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import building
from onnxcl.graph.primitives import Input, Marked
from onnxcl.graph.tensor import Tensor, concat, where
from onnxcl.training import step
from onnxcl.training.skipping import only_if
from onnxcl.training.source import Slot

_SCALE, _STEPS = ("loss_scale", ""), ("loss_scale_steps", "")
SLOTS: dict[Slot, Data] = {_SCALE: np.array(2**15, FLOAT32), _STEPS: np.array(0, INT32)}
_GROWTH_STEPS = 2000
# At the least scale, a gradient that is not finite is no overflow. It reaches the weights, where it is noticed.
_LEAST, _MOST = 2.0**-14, 2.0**32
_GRADIENT = Marked(tag="a gradient that may have overflowed")


def scaled(graph: Graph) -> Graph:
    """With a scaled target for each tape. A pass without any gets one as an output."""

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor | None:
        if not isinstance(tag_of(node), Deferred):
            return None
        x, target = inputs
        return _unscaled(Tensor.make(node.op, x, target * _slot(_SCALE).cast(target.dtype)))

    if any(isinstance(tag_of(node), Deferred) for node in graph.nodes):
        return graph.rewrite(rule)
    loss = graph.outputs[step.LOSS]
    return Graph(graph.outputs | {step.TARGET: loss * _slot(_SCALE).cast(loss.dtype)})


def unscaling(update: step.Update) -> step.Update:
    """For the gradients of that output."""
    return lambda weights, by_weight: update(weights, {name: _unscaled(x) for name, x in by_weight.items()})


def skipping_overflows(graph: Graph, slots: Collection[str]) -> Graph:
    """With the next scale. After an overflow, `slots` and whatever follows from gradients keep their values."""
    if not (gradients := [x for x in graph.nodes if x.op == _GRADIENT]):
        return graph
    moved = set(gradients)
    for node in graph.nodes:
        if not moved.isdisjoint(node.inputs):
            moved.add(node)
    with building():
        scale, steps = _slot(_SCALE), _slot(_STEPS)
        zeros = [(x - x).sum().cast(FLOAT32).reshape([1]) for x in gradients]  # or NaN
        is_good = concat(zeros, 0).sum().equal(0)
        grows = steps >= _GROWTH_STEPS - 1
        after = {
            _SCALE: where(is_good, where(grows, scale * 2, scale), scale * 0.5).clip(_LEAST, _MOST),
            _STEPS: where(is_good & ~grows, steps + 1, 0),
        }
        is_taken = is_good | (scale <= _LEAST)
    updates = {step.variable_name(name): x for name, x in graph.outputs.items() if step.is_next(name)}
    graph = Graph(graph.outputs | {step.next_name(step.slot_name(*key)): x for key, x in after.items()})
    return only_if(is_taken, graph, [name for name, x in updates.items() if name in slots or x in moved])


def _slot(key: Slot) -> Tensor:
    return Tensor.make(Input(step.slot_name(*key), (), SLOTS[key].dtype))


def _unscaled(gradient: Tensor) -> Tensor:
    """Without infinities, since a step may go on to use the weights that it has updated, as a GAN's does."""
    scale = _slot(_SCALE)
    x = Tensor.make(_GRADIENT, gradient).map("recall")
    return where((x.map("abs") < math.inf) | (scale <= _LEAST), x * (1 / scale).cast(x.dtype), 0)

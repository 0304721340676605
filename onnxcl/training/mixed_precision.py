"""Mixed precision: the layers of a pass get their operands, their results and their cotangents rounded to 16 bits.

Weights, sums and all other arithmetic stay float32. The compiler finds the roundings, and makes use of them.
"""

from collections import defaultdict
from collections.abc import Collection
from functools import reduce

import numpy as np

from onnxcl.errors import InputError
from onnxcl.gradients.tapes import Deferred, tag_of
from onnxcl.graph.dims import hint, product
from onnxcl.graph.dtypes import FLOAT16, FLOAT32
from onnxcl.graph.graph import Graph, ancestors
from onnxcl.graph.halves import ROUNDINGS, TYPE_NAMES, Half, RoundsCotangent, common_half, rounded, sources
from onnxcl.graph.primitives import Cast, Concat, Conv, Copy, Gather, Map, Marked, MatMul, Reduce
from onnxcl.graph.recurrence import Carried, Slot
from onnxcl.graph.tensor import Tensor
from onnxcl.graph.tiles import Precision
from onnxcl.graph.views import View
from onnxcl.training.step import is_next

_FEW_TERMS = 8  # a shorter sum gains nothing, and may be one of positions or coordinates
_OF_ANY_TYPE = Map | Reduce | MatMul | Conv | View | Concat | Gather | Copy | Marked | Slot


def choose_half(precision: Precision, policy: Half | None) -> Half | None:
    if precision != "fp16" and precision != "bf16":
        return policy
    if policy not in (None, precision):
        raise InputError(
            f"The model has layers with the policy mixed_{TYPE_NAMES[policy]}, so it cannot train in {precision}. "
            f'Leave the precision out, or make it "{policy}".'
        )
    return precision


def mixed(graph: Graph, batch: Collection[str], half: Half, *, is_declared: bool, rounds_cotangents: bool) -> Graph:
    """`batch` names the inputs that hold data. If `half` `is_declared`, the graph's own types say where it applies."""
    graph, declared = _widened(graph, half)
    data = [x for x in graph.nodes if isinstance(x.op, Carried)] + [graph.inputs[x] for x in batch if x in graph.inputs]
    activations = _descendants(graph, data)
    layers = _layers(graph, activations) & (declared if is_declared else activations)
    # An activation is rounded for all of its readers, so that it is stored once. Data and weights are for a layer only.
    hidden = _descendants(graph, layers).difference(sources(x for name, x in graph.outputs.items() if is_next(name)))
    operands = sources(x for layer in layers for x in layer.inputs)
    shared = hidden.intersection([*operands, *_results(graph, layers, activations)])

    def operand(x: Tensor) -> Tensor:
        views, base = list[View](), x
        while isinstance(base.op, View):
            views, base = [base.op, *views], base.inputs[0]
        return x if common_half(x) else reduce(lambda x, op: Tensor.make(op, x), views, rounded(base, half))

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor:
        x = Tensor.make(node.op, *(map(operand, inputs) if node in layers else inputs))
        if node not in shared:
            return x
        x = x if x.op in ROUNDINGS else rounded(x, half)
        return Tensor.make(Marked(tag=RoundsCotangent(half)), x) if rounds_cotangents else x

    return graph.rewrite(rule)


def _widened(graph: Graph, half: Half) -> tuple[Graph, set[Tensor]]:
    """With float32 for the 16-bit type, and roundings for the casts to it; and the nodes that had that type."""
    declared: set[Tensor] = set()

    def rule(node: Tensor, inputs: list[Tensor]) -> Tensor:
        is_half = node.dtype.name == TYPE_NAMES[half]
        if isinstance(node.op, Cast):
            x = inputs[0].cast(FLOAT32 if is_half else node.dtype, rounds=node.op.rounds)
            return rounded(x, half) if is_half and node.op.rounds else x
        if not isinstance(node.op, _OF_ANY_TYPE):
            inputs = [x.cast(own.dtype) for x, own in zip(inputs, node.inputs, strict=True)]
        x = Tensor.make(node.op, *inputs)
        if is_half:
            declared.add(x := x.widen())
        return x

    if not any(x.dtype.name == TYPE_NAMES[half] for x in graph.nodes):
        return graph, declared
    outputs = graph.rewrite(rule).outputs
    return Graph({name: x.cast(graph.outputs[name].dtype) for name, x in outputs.items()}), declared


def _descendants(graph: Graph, roots: Collection[Tensor]) -> set[Tensor]:
    """Not by way of a gradient, since what follows from that are weights."""
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs) and not isinstance(tag_of(node), Deferred):
            found.add(node)
    return found


def _layers(graph: Graph, activations: set[Tensor]) -> set[Tensor]:
    """The products on the way to a loss or a prediction. Those of metrics and optimizers are left alone."""
    ends = [x for name, x in graph.outputs.items() if not is_next(name)]
    ends += [x.inputs[1] for x in graph.nodes if isinstance(tag_of(x), Deferred)]
    products = (x for x in ancestors(ends) if isinstance(x.op, MatMul | Conv) and x in activations)
    return {x for x in products if x.dtype == FLOAT32 and _terms(x) >= _FEW_TERMS}


def _terms(layer: Tensor) -> int:
    weights = layer.inputs[1].shape
    return hint(weights[-2] if isinstance(layer.op, MatMul) else product(weights[:-1]))


def _results(graph: Graph, layers: set[Tensor], activations: set[Tensor]) -> list[Tensor]:
    """Each layer's result, after any bias."""
    readers = defaultdict[Tensor, list[Tensor]](list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)

    def result(layer: Tensor) -> Tensor:
        x = layer
        while len(readers[x]) == 1 and isinstance(readers[x][0].op, View):
            (x,) = readers[x]
        is_added_to = len(readers[x]) == 1 and readers[x][0].op == Map("add")
        has_bias = is_added_to and any(y not in activations and not _is_mask(y) for y in readers[x][0].inputs)
        return readers[x][0] if has_bias else layer

    return [result(layer) for layer in layers]


def _is_mask(x: Tensor) -> bool:
    """Its huge numbers would round to infinities, which a later factor of zero turns into NaN."""
    known = (y.value for y in ancestors([x]) if y.value is not None and y.dtype == FLOAT32)
    return any((abs(value) > np.finfo(FLOAT16).max).any() for value in known)

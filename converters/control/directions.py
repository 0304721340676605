"""Two recurrent layers that read one input in opposite directions become one, whose turns advance both."""

from itertools import permutations
from typing import Any

import numpy as np

from onnxcl.converters.handlers.values import Value

_WEIGHTS, _STATES = slice(1, 4), slice(5, None)  # among a layer's inputs


def pair_directions(graph: Any, nodes: list[Any]) -> list[Any]:
    layers = [node for node in nodes if node.type in ("LSTM", "GRU") and "direction" not in node.attr]
    for forward, backward in permutations(layers, 2):
        if forward.graph and backward.graph and _are_opposite(graph, forward, backward):
            _merge(graph, forward, backward)
    return list(graph.get_nodes())


def _are_opposite(graph: Any, forward: Any, backward: Any) -> bool:
    for a, b in ((forward, backward), (backward, forward)):
        if a.type != b.type or a.input[4] or a in graph.extract_sub_graph_nodes(b.output):
            return False
    if any(Value(graph, name, "").known is None for node in (forward, backward) for name in node.input[_WEIGHTS]):
        return False
    (source, order, flipped), theirs = (_view(graph, node.input[0]) for node in (forward, backward))
    same = all(forward.attr.get(name) == backward.attr.get(name) for name in ("hidden_size", "linear_before_reset"))
    return same and order[0] not in flipped and theirs == (source, order, flipped | {order[0]})


def _view(graph: Any, name: str) -> tuple[str, list[int], set[int]]:
    """The tensor that this one only rearranges, that tensor's axes in their new order, and those that are reversed."""
    node = graph.get_node_by_output(name)
    argument = Value(graph, node.input[1], "").known if node.type in ("Transpose", "ReverseV2") else None
    if node.type != "Identity" and argument is None:
        return name, [0, 1, 2], set()
    source, order, flipped = _view(graph, node.input[0])
    axes = [] if argument is None else [order[axis] for axis in argument]
    return (source, axes, flipped) if node.type == "Transpose" else (source, order, flipped ^ set(axes))


def _merge(graph: Any, forward: Any, backward: Any) -> None:
    x = Value(graph, forward.input[0], forward.name)
    pairs = [[Value(graph, name, x.scope) for name in pair] for pair in zip(forward.input, backward.input, strict=True)]
    weights = [x.constant(np.concatenate([y.required("weight") for y in pair]), x.dtype) for pair in pairs[_WEIGHTS]]
    states = [a.apply("Concat", b, axis=0) for a, b in pairs[_STATES]]
    activations = [name for node in (forward, backward) for name in node.get_attr_value("activations")]
    options = {**forward.attr, "activations": activations, "direction": "bidirectional"}
    rows, *last = x.several(len(forward.output), forward.type, *weights, None, *states, **options)
    for side, node in enumerate((forward, backward)):
        own = rows.apply("Slice", [side], [side + 1], [1])
        if node is backward:  # ONNX has its rows in the order of the input
            _skip_reversals(graph, node, own)
            own = own.apply("Slice", [-1], [-(2**63)], [0], [-1])
        for name, result in zip(node.output, (own, *(y.part(side, side + 1) for y in last)), strict=True):
            graph.replace_all_inputs(name, result.name)
        graph.remove_node(node.name)


def _skip_reversals(graph: Any, backward: Any, upright: Value) -> None:
    """Whatever would bring the backward layer's rows into the order of the input gets `upright` instead."""
    rows = [node.output[0] for node in graph.find_output_consumers(backward.output[0])]  # squeezed
    for node in [node for node in graph.get_nodes() if node.type == "ReverseV2" and graph.get_rank(node.input[0]) == 3]:
        source, order, flipped = _view(graph, node.output[0])
        if source in rows and flipped == {0}:
            graph.replace_all_inputs(node.output[0], upright.apply("Squeeze", [1]).transpose(*order).name)

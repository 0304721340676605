"""A random crop is a slice whose bounds are data. As a gather it shows that its size is not, and needs no host."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

Nodes = Mapping[str, Any]


def gather_random_windows(graph: Any) -> None:
    """Rewrite each `x[start : start + size]` in a GraphDef, if `start` is drawn at random and `size` is a constant."""
    nodes = {node.name: node for node in graph.node}
    for node in [node for node in graph.node if _is_plain_slice(node, nodes)]:
        starts, ends = (nodes[name].input for name in node.input[1:3])
        for axis, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if (size := _window(start, nodes.get(end), nodes)) is None:
                continue
            stem, index = f"{node.name}/window_{axis}", node.attr["Index"].type
            offsets = _constant(graph, f"{stem}/offsets", np.arange(size), index)
            places = _add(graph, f"{stem}/places", "AddV2", [start, offsets], T=index)
            inputs = [node.input[0], places, _constant(graph, f"{stem}/axis", axis, index)]
            node.input[0] = _add(
                graph, stem, "GatherV2", inputs, Tparams=node.attr["T"].type, Tindices=index, Taxis=index
            )
            node.attr["begin_mask"].i |= 1 << axis
            node.attr["end_mask"].i |= 1 << axis
            starts[axis] = ends[axis] = inputs[2]  # any constant will do under the masks


def _is_plain_slice(node: Any, nodes: Nodes) -> bool:
    if node.op != "StridedSlice" or node.attr["ellipsis_mask"].i or node.attr["new_axis_mask"].i:
        return False
    if not all(name in nodes for name in node.input[1:]):
        return False
    starts, ends, steps = (nodes[name] for name in node.input[1:])
    parts = map(nodes.get, steps.input) if steps.op == "Pack" else [steps]
    return bool(starts.op == ends.op == "Pack" and all(np.all(_value(part) == 1) for part in parts))


def _window(start: str, end: Any, nodes: Nodes) -> int | None:
    if end is None or end.op != "AddV2" or end.input[0] != start:
        return None
    size = _value(nodes.get(end.input[1]))
    return int(size) if size is not None and size > 1 and _is_drawn(start, nodes) else None


def _is_drawn(name: str, nodes: Nodes) -> bool:
    """Other windows may hang over the edge, where a slice comes out shorter and a gather fails."""
    seen, pending = set(), [name]
    while pending:
        node = nodes[pending.pop().split(":")[0]]
        if node.op.startswith("StatelessRandom"):
            return True
        if node.name not in seen and node.op != "Shape":
            seen.add(node.name)
            pending.extend(node.input)
    return False


def _value(node: Any) -> Any:
    return tf.make_ndarray(node.attr["value"].tensor) if node is not None and node.op == "Const" else None


def _constant(graph: Any, name: str, value: Any, dtype: int) -> str:
    _add(graph, name, "Const", [], dtype=dtype)
    graph.node[-1].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.as_dtype(dtype)))
    return name


def _add(graph: Any, name: str, operation: str, inputs: list[str], **types: int) -> str:
    node = graph.node.add(name=name, op=operation, input=inputs)
    for key, dtype in types.items():
        node.attr[key].type = dtype
    return name

"""Common subexpressions. An optimizer repeats its scalar arithmetic for each weight, and tf2onnx is slow."""

from collections.abc import Collection, Hashable
from typing import Any

from onnxcl.converters.pure.unbinding import MARK, nodes_in_order

_MERGED = ("AddV2", "Cast", "Mul", "Pow", "RealDiv", "Sqrt", "Sub")


def merge_duplicates(graph: Any, fetches: Collection[str]) -> None:
    """In a GraphDef without control edges, have nodes read the first of equal ones, and no plain copy."""
    kept = {name.removesuffix(":0") for name in fetches}
    firsts: dict[Hashable, str] = {}
    replaced: dict[str, str] = {}
    for node in nodes_in_order(graph):
        node.input[:] = [replaced.get(name.removesuffix(":0"), name) for name in node.input]
        if node.name in kept or node.name.startswith(MARK):
            continue
        if node.op == "Identity":
            replaced[node.name] = node.input[0]
        elif node.op in _MERGED or (node.op == "Const" and not node.attr["value"].tensor.tensor_shape.dim):
            settings = (node.attr[key].SerializeToString() for key in sorted(node.attr) if not key.startswith("_"))
            replaced[node.name] = firsts.setdefault((node.op, *node.input, *settings), node.name)

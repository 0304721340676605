"""Elementwise operations."""

from typing import Any

from onnxcl.converters.handlers.building import apply, become, handles, scalar


@handles("Erfc")
def erfc(graph: Any, node: Any) -> None:
    """TensorFlow writes the exact GELU with it."""
    (x,) = node.input
    become(graph, node, "Sub", scalar(graph, 1, like=x), apply(graph, "Erf", x))

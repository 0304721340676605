"""The table of handlers, and the few calls that they rewrite tf2onnx's graph with."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper
from tf2onnx import utils

Handler = Callable[[Any, Any], None]
HANDLERS: dict[str, Handler] = {}


def handles(operation: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS[operation] = handler
        return handler

    return register


def scalar(graph: Any, value: float, like: str) -> str:
    dtype = helper.tensor_dtype_to_np_dtype(graph.get_dtype(like))
    return str(graph.make_const(utils.make_name("scalar"), np.array(value, dtype)).output[0])


def apply(graph: Any, operator: str, *inputs: str, **attributes: Any) -> str:
    return str(graph.make_node(operator, list(inputs), attr=attributes).output[0])


def become(graph: Any, node: Any, operator: str, *inputs: str) -> None:
    """Reusing the node keeps its name, which holds the user's layer name, and its place in the graph."""
    node.type = operator
    graph.replace_inputs(node, list(inputs))

"""Which translation an operation gets: a handler's, tf2onnx's own where that is trusted, or none."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tensorflow.python.framework import op_def_registry
from tf2onnx import tfonnx

from onnxcl.converters.corrections.trusted import INERT, TRUSTED
from onnxcl.converters.handlers import HANDLERS, Handler
from onnxcl.errors import ConversionError


@contextlib.contextmanager
def with_handlers() -> Iterator[None]:
    """tf2onnx maps each graph and subgraph to ONNX. One from TFLite is first mapped to TensorFlow's operations."""
    map_graph = tfonnx.tensorflow_onnx_mapping

    def map_with_handlers(graph: Any, stock: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        if options.get("is_tflite"):  # an operation that has a handler stays as it is until the second mapping
            table = {operation: entry for operation, entry in stock.items() if operation not in HANDLERS}
        else:
            _refuse_untrusted(graph, stock)
            table = stock | {operation: _entry(handler) for operation, handler in HANDLERS.items()}
        return map_graph(graph, table, *arguments, **options)

    with mock.patch.object(tfonnx, "tensorflow_onnx_mapping", map_with_handlers):
        yield


def _refuse_untrusted(graph: Any, stock: dict[str, Any]) -> None:
    """Even one that tf2onnx would leave alone, since ONNX may have another operator of that name."""
    refused: dict[str, str] = {}
    for node in _nodes(graph):
        is_internal = node.type in stock and op_def_registry.get(node.type) is None  # a step of tf2onnx's own
        if not (node.need_skip() or is_internal or node.type in HANDLERS or node.type in TRUSTED | INERT):
            refused.setdefault(node.type, node.name)
    if refused:
        listed = ", ".join(f"{operation} (at '{name}')" for operation, name in refused.items())
        raise ConversionError(
            f"There is no ONNX translation for TensorFlow's {listed}.\n"
            "Rewrite that part of the model with other operations."
        )


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.get_nodes():
        yield node
        for body in (node.get_body_graphs() or {}).values():
            yield from _nodes(body)


def _entry(handler: Handler) -> tuple[Any, dict[str, Any]]:
    return (lambda graph, node, **_: handler(graph, node)), {}

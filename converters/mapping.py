"""Which translation an operation gets: a handler's, or tf2onnx's own."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tf2onnx import tfonnx

from onnxcl.converters.handlers import HANDLERS, Handler


@contextlib.contextmanager
def with_handlers() -> Iterator[None]:
    """tf2onnx maps each graph and subgraph to ONNX. One from TFLite is first mapped to TensorFlow's operations."""
    map_graph = tfonnx.tensorflow_onnx_mapping

    def map_with_handlers(graph: Any, stock: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        if options.get("is_tflite"):  # an operation that has a handler stays as it is until the second mapping
            table = {operation: entry for operation, entry in stock.items() if operation not in HANDLERS}
        else:
            table = stock | {operation: _entry(handler) for operation, handler in HANDLERS.items()}
        return map_graph(graph, table, *arguments, **options)

    with mock.patch.object(tfonnx, "tensorflow_onnx_mapping", map_with_handlers):
        yield


def _entry(handler: Handler) -> tuple[Any, dict[str, Any]]:
    return (lambda graph, node, **_: handler(graph, node)), {}

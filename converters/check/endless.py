"""A loop that ends on the inputs it is meant for need not end on drawn ones, so such a model is run against a clock."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator

import onnx


def may_not_end(graph: onnx.GraphProto, outer: Collection[str] = ()) -> bool:
    """Whether the number of a loop's turns depends on the values of inputs, and not only on their sizes."""
    bounded = {*outer, *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        if (node.op_type == "Loop" and node.input[0] not in bounded) or any(may_not_end(x, bounded) for x in bodies):
            return True
        if node.op_type in ("Shape", "Size") or (not bodies and bounded >= set(filter(None, node.input))):
            bounded.update(node.output)
    return False


@contextlib.contextmanager
def stopped_after(seconds: float, stop: Callable[[], None]) -> Iterator[None]:
    timer = threading.Timer(seconds, stop)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()

"""Keeping a few calls in flight, so that one's transfers overlap another's kernels."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from onnxcl.engine.values import detached
from onnxcl.graph.dtypes import ELEMENTS
from onnxcl.graph.node import SMALL
from onnxcl.runtime.array import Array
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.transfer_queue import TransferQueue


def stream(
    feeds: Iterable[dict[str, Any]], start: Callable[[dict[str, Any]], list[Any]], context: Context, depth: int
) -> Iterator[list[Any]]:
    """The results of `start` for each feed, on the host. A failure comes in its turn, after the results before it."""
    transfers, in_flight = TransferQueue(context), deque[tuple[list[Any], Any, list[Any]]]()

    def sent(x: Any, used: list[Any]) -> Any:
        # A small tensor may decide shapes, so it is more use on the host.
        is_bulky = isinstance(x, np.ndarray) and x.size > SMALL and x.dtype.name in ELEMENTS
        return transfers.upload(x, used) if is_bulky else detached(x)

    def fetched(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(fetched, x))
        return transfers.download(x) if isinstance(x, Array) else x

    def collect() -> list[Any]:
        results, marker, used = in_flight.popleft()
        transfers.finish(marker, used)
        return list(map(fetched, results))

    remaining, failure = iter(feeds), None
    while True:
        try:
            if (feed := next(remaining, None)) is None:
                break
            used: list[Any] = []
            in_flight.append((start({name: sent(x, used) for name, x in feed.items()}), transfers.mark(), used))
        except Exception as error:
            failure = error
            break
        if len(in_flight) >= depth:
            yield collect()
    while in_flight:
        yield collect()
    if failure is not None:
        raise failure

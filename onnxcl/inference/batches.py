"""Running a session over files' worth of inputs, timed, and joining the results."""

import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxcl.data.inputs import Batch
from onnxcl.inference.session import InferenceSession

_TIMED_CALLS, _TIMED_SECONDS = 6, 0.3  # the first batch is repeated for a median, until one of these is reached


@dataclass(frozen=True)
class Results:
    outputs: dict[str, Any]
    paths: list[Path]  # of the images, in the order of the outputs' first axis
    first_seconds: float  # the first call, which compiles or loads the kernels
    warm_seconds: float  # the median of the others


def run_batches(session: InferenceSession, batches: Iterable[Batch]) -> Results:
    seconds: list[float] = []

    def timed(batch: Batch) -> list[Any]:
        start = time.perf_counter()
        values = session.run(None, batch.feed)
        seconds.append(time.perf_counter() - start)
        return values

    results: list[list[Any]] = []  # of each call
    images: list[list[Path]] = []
    for batch in batches:
        results.append(timed(batch))
        images.append(batch.paths)
        while len(results) == 1 and len(seconds) < _TIMED_CALLS and sum(seconds[1:]) < _TIMED_SECONDS:
            timed(batch)
    paths, counts = list(chain.from_iterable(images)), list(map(len, images))
    outputs = {
        output.name: _join(list(values), counts, batch.size) if paths else values[0]
        for output, values in zip(session.get_outputs(), zip(*results, strict=True), strict=True)
    }
    return Results(outputs, paths, seconds[0], statistics.median(seconds[1:]))


def _join(values: list[Any], counts: list[int], size: int) -> Any:
    """Joins on the batch axis, less the rows that filled it up, or else on a new axis. Unlike shapes stay a list."""
    if not all(isinstance(x, np.ndarray) and x.shape == np.shape(values[0]) for x in values):
        return values if len(values) > 1 else values[0]
    if values[0].shape[:1] == (size,):
        return np.concatenate([x[:count] for x, count in zip(values, counts, strict=True)])
    return np.stack(values) if len(values) > 1 else values[0]

"""Running a session over files' worth of inputs, timed, and joining the results."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxcl.data.inputs import Batch
from onnxcl.inference.session import InferenceSession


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

    parts: list[list[Any]] = []
    counts, paths, size = list[int](), list[Path](), 1
    for batch in batches:
        parts.append(timed(batch))
        counts.append(len(batch.paths))
        paths += batch.paths
        size = batch.size
        # Enough calls for a median, unless they are slow.
        while len(parts) == 1 and len(seconds) < 6 and sum(seconds[1:]) < 0.3:
            timed(batch)
    outputs = {
        output.name: _join([part[n] for part in parts], counts, size) if paths else parts[0][n]
        for n, output in enumerate(session.get_outputs())
    }
    return Results(outputs, paths, seconds[0], statistics.median(seconds[1:]))


def _join(values: list[Any], counts: list[int], size: int) -> Any:
    """Along the batch axis and without the filling, or else on a new axis. Results of unlike shapes stay a list."""
    if not all(isinstance(x, np.ndarray) and x.shape == np.shape(values[0]) for x in values):
        return values if len(values) > 1 else values[0]
    if values[0].shape[:1] == (size,):
        return np.concatenate([x[:count] for x, count in zip(values, counts, strict=True)])
    return np.stack(values) if len(values) > 1 else values[0]

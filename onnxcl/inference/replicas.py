"""One model on several devices, each of which takes some rows of a batch."""

import math
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from onnxcl.engine.planner import Call
from onnxcl.engine.runner import Runner
from onnxcl.engine.source import Source
from onnxcl.engine.values import on_host
from onnxcl.errors import InputError
from onnxcl.inference.row_independence import RowIndependence

_ADVICE = "A batch cannot be split among devices for this model. Pass one device."


class Replicas:
    """An input whose first size is open holds the batch. Every device gets the others whole."""

    def __init__(self, source: Source, runners: Sequence[Runner]) -> None:
        self._runners, self._batched = runners, []
        for name in source.required:
            port = source.ports[name]
            if port.dtype is None:
                raise InputError(f"Input {name!r} is not a tensor. {_ADVICE}")
            if port.shape is None or (port.shape and not isinstance(port.shape[0], int)):
                self._batched.append(name)
        if not self._batched:
            raise InputError(f"No input has an open size on its first axis. {_ADVICE}")
        for port in source.results:
            if port.shape is not None and (not port.shape or isinstance(port.shape[0], int)):
                raise InputError(f"Output {port.name!r} has no open size on its first axis. {_ADVICE}")
        self._rows, self._has_warned = RowIndependence(source), False
        self._workers = [ThreadPoolExecutor(1, "onnxcl replica") for _ in runners[1:]]

    def run(self, feed: Mapping[str, Any]) -> tuple[dict[str, Any], list[Call]]:
        feed = {name: on_host(x) for name, x in feed.items()}
        counts = {name: len(feed[name]) for name in self._batched if feed[name].ndim}
        if len(set(counts.values())) > 1:
            listed = ", ".join(f"{count} in {name!r}" for name, count in counts.items())
            raise InputError(
                f"The inputs differ in their rows ({listed}). Give each the whole batch, or pass one device."
            )
        rows = max(counts.values(), default=0)
        if (used := min(rows, len(self._runners))) < 2 or not self._can_split(feed, list(counts)):
            return self._runners[0].run(feed, to_host=True)
        spans = list(pairwise(math.ceil(rows * n / used) for n in range(used + 1)))

        def run_part(number: int) -> tuple[dict[str, Any], list[Call]]:
            start, end = spans[number]
            part = feed | {name: feed[name][start:end] for name in counts}
            results, calls = self._runners[number].run(part, to_host=True)
            return {name: on_host(x) for name, x in results.items()}, calls

        others = [self._workers[number - 1].submit(run_part, number) for number in range(1, used)]
        try:
            first = run_part(0)
        finally:
            for other in others:
                other.exception()  # waits, since the caller may change its arrays once we return
        parts, calls = zip(first, *(other.result() for other in others), strict=True)
        joined = {name: np.concatenate([part[name] for part in parts]) for name in first[0]}
        return joined, [call for some in calls for call in some]

    def _can_split(self, feed: Mapping[str, Any], batched: list[str]) -> bool:
        if (coupling := self._rows.coupling(feed, batched)) and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"Batches run whole on the first device: {coupling.cause}.", stacklevel=5)
        return coupling is None

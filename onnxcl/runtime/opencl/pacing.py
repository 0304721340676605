"""Long work is handed over in parts, or waited for from a distance.

Ctrl-C interrupts no call into a driver. And a watchdog resets a GPU that keeps its display waiting for 2 s.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from onnxcl.graph.dims import hint
from onnxcl.plan.plan import Plan
from onnxcl.runtime.opencl.launches import Enqueued

_PART = 2**35  # operations for each core: some tenths of a second
_SECONDS = 0.05  # of a part under a watchdog. Some kernels are ten times slower than their operations suggest
_BYTE = 32  # operations that take as long as a byte of traffic
_MOST_LAUNCHES = 4096  # in a part, however short they are


class Paced(NamedTuple):
    launches: list[Enqueued]
    places: list[int]
    cuts: list[int]  # the launches that begin a part, other than the first


class Pacer:
    """Cuts a call's launches into parts. A launch's work is taken to grow with its number of groups."""

    def __init__(self, plan: Plan, cores: int, ranges: Sequence[int]) -> None:
        """`ranges` says for each launch which of a call's numbers of groups is its own."""
        work = [hint(x.flops) + _BYTE * hint(x.traffic) for x in plan.launches]
        groups = [hint(x.groups) * (hint(x.loop[1]) if x.loop else 1) or 1 for x in plan.launches]
        part = cores * _PART if plan.pace is None else plan.pace * _SECONDS
        self._fractions = np.array(work, float) / np.array(groups, float) / part
        self._ranges, self._may_split = np.array(ranges, int), plan.pace is not None

    def pace(self, launches: list[Enqueued], places: list[int], groups: Sequence[int]) -> Paced:
        """`places` says which of the plan's launches each is. Most calls are one part."""
        fractions = np.maximum(self._fractions * np.array(groups, float)[self._ranges], 1 / _MOST_LAUNCHES)
        if len(places) == len(fractions) and fractions.sum() < 1:
            return Paced(launches, places, [])
        fractions = fractions[places]
        if self._may_split and (fractions > 1).any():
            pieces = [_split(launch, math.ceil(x)) for launch, x in zip(launches, fractions, strict=True)]
            counts = np.array(list(map(len, pieces)))
            launches = [piece for some in pieces for piece in some]
            places, fractions = np.repeat(places, counts).tolist(), np.repeat(fractions / counts, counts)
        parts = np.floor(np.cumsum(fractions))
        return Paced(launches, places, (np.flatnonzero(np.diff(parts)) + 1).tolist())


def _split(launch: Enqueued, count: int) -> list[Enqueued]:
    """A kernel adds its launch's offset to the number of its work-group."""
    kernel, (items, _), group, offset = launch
    step, iteration = math.ceil(items // group[0] / count) * group[0], offset[1] if offset else 0
    return [(kernel, (min(step, items - first), 1), group, (first, iteration)) for first in range(0, items, step)]


def interruptibly(work: Callable[[], object]) -> None:
    """Ctrl-C ends the wait, and leaves `work` to finish. Python does not exit before that, which could crash it."""
    if threading.current_thread() is not threading.main_thread():
        work()
        return
    outcome = Future[object]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="onnxcl-build").start()
    except RuntimeError:  # Python is exiting, or the process may have no more threads
        run()
    outcome.result()

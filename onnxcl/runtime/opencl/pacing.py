"""Ctrl-C interrupts no call into a driver, so long work is handed over in parts, or waited for from a distance."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from onnxcl.graph.dims import hint
from onnxcl.plan.plan import Plan

_PART = 2**35  # operations for each core: some tenths of a second
_BYTE = 32  # operations that take as long as a byte of traffic
_MOST_LAUNCHES = 4096  # in a part, however short they are


class Pacer:
    """Says where a call's launches are cut into parts. A launch's work is taken to grow with its number of groups."""

    def __init__(self, plan: Plan, cores: int, ranges: Sequence[int]) -> None:
        """`ranges` says for each launch which of a call's numbers of groups is its own."""
        work = [hint(x.flops) + _BYTE * hint(x.traffic) for x in plan.launches]
        groups = [hint(x.groups) * (hint(x.loop[1]) if x.loop else 1) or 1 for x in plan.launches]
        self._fractions = np.array(work, float) / np.array(groups, float) / (cores * _PART)
        self._ranges = np.array(ranges, int)

    def cuts(self, groups: Sequence[int], places: Sequence[int]) -> list[int]:
        """The launches that begin a part, other than the first. Most calls are one part."""
        fractions = np.maximum(self._fractions * np.array(groups, float)[self._ranges], 1 / _MOST_LAUNCHES)
        if len(places) == len(fractions) and fractions.sum() < 1:
            return []
        parts = np.floor(np.cumsum(fractions[list(places)]))
        return (np.flatnonzero(np.diff(parts)) + 1).tolist()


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

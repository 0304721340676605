"""Timing several contestants fairly on one machine.

They take turns, in rounds, so that a machine that slows down slows all of them. A turn is a block of calls, because a
runtime at its best keeps its threads spinning and its weights cached from one call to the next.
"""

import gc
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np

ROUNDS = 9
FEWEST_ROUNDS = 3  # taken even if they overrun the budget
_WARMING = 0.1  # the fraction of a turn that is not timed
_POLL_SECONDS = 0.02  # longer than the tick at which any system counts a process's CPU time
_MOST_POLLS = 25  # a thread that never rests must not hang the run


@dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    median: float
    lower_quartile: float
    upper_quartile: float
    fastest: float
    calls: int
    round_medians: tuple[float, ...]

    @classmethod
    def of(cls, rounds: Sequence[Sequence[float]]) -> Self:
        samples = np.concatenate(rounds)
        fastest, lower, median, upper = map(float, np.percentile(samples, [0, 25, 50, 75]))
        return cls(median, lower, upper, fastest, len(samples), tuple(float(np.median(turn)) for turn in rounds))

    def each_of(self, repeats: int) -> Self:
        """The timing of one of the `repeats` that a call holds."""
        times = (self.median, self.lower_quartile, self.upper_quartile, self.fastest)
        median, lower, upper, fastest = (seconds / repeats for seconds in times)
        rounds = tuple(seconds / repeats for seconds in self.round_medians)
        return type(self)(median, lower, upper, fastest, self.calls * repeats, rounds)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, as a fraction of the median."""
        return (self.upper_quartile - self.lower_quartile) / 2 / self.median


class CallFailed(Exception):
    """The contestant called `name` raised this exception's cause."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


def settle(cpu_time: Callable[[], float] = time.process_time, sleep: Callable[[float], None] = time.sleep) -> None:
    """Return once this process's threads have stopped spinning, whichever runtime or driver they belong to."""
    for _ in range(_MOST_POLLS):
        before = cpu_time()
        sleep(_POLL_SECONDS)
        if cpu_time() - before < _POLL_SECONDS / 10:
            return


def interleave(
    calls: Mapping[str, Callable[[], object]],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    pause: Callable[[], None] = settle,
    preparations: Mapping[str, Callable[[], object]] | None = None,
) -> dict[str, Timing]:
    """Time each call by the host's clock, with about `seconds` of calls shared equally among them.

    A preparation comes before each call of the same name, and is not timed.
    """
    names = list(calls)
    rounds: dict[str, list[list[float]]] = {name: [] for name in names}
    spent = 0.0
    # Each turn waits for at least one poll, so many short turns would be mostly waiting.
    count = min(max(int(seconds / _POLL_SECONDS), FEWEST_ROUNDS), ROUNDS)
    with _without_collection():
        for number in range(count):
            if not names or (number >= FEWEST_ROUNDS and spent >= seconds):
                break
            # Reversed every other round, so that a steady drift favours nobody.
            for name in reversed(names) if number % 2 else names:
                pause()
                start, turn = clock(), seconds / count / len(names)
                prepare = (preparations or {}).get(name)
                try:
                    # Untimed calls wake the threads, refill the caches and switch the GPU to this context.
                    _repeat(calls[name], prepare, turn * _WARMING, clock)
                    rounds[name].append(_repeat(calls[name], prepare, turn * (1 - _WARMING), clock))
                except Exception as error:
                    raise CallFailed(name) from error
                spent += clock() - start
    return {name: Timing.of(turns) for name, turns in rounds.items()}


def _repeat(
    call: Callable[[], object], prepare: Callable[[], object] | None, seconds: float, clock: Callable[[], float]
) -> list[float]:
    """The times of as many calls as fill `seconds`, and of at least one."""
    samples, deadline = [], clock() + seconds
    while True:
        if prepare:
            prepare()
        start = clock()
        call()
        end = clock()
        samples.append(end - start)
        if end >= deadline:
            return samples


@contextmanager
def _without_collection() -> Iterator[None]:
    """A collection would charge one contestant for walking the others' objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""One case: the contestants enter, their answers are checked, and those that are right are timed."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxcl.bench.agreement import relative_error
from onnxcl.bench.contestant import OURS, Contestant, Unavailable
from onnxcl.bench.results import Entry, finite_or_none
from onnxcl.bench.timing import CallFailed, Timing, interleave
from onnxcl.errors import Error

_TRIAL_SECONDS = 0.15  # for each of a contestant's ways to run


def contest(
    entrants: Mapping[str, Callable[[], Sequence[Contestant]]],
    expected: Sequence[Any] | None,
    tolerance: float,
    seconds: float,
    reference: str = "onnxruntime",
) -> dict[str, Entry]:
    """Whatever goes wrong with one contestant is recorded in its entry, and the others go on.

    `expected` is the answer of `reference`. Without it, the first peer to answer is the reference.
    """
    entries: dict[str, Entry] = {}
    entered: dict[str, Contestant] = {}
    for name, enter in entrants.items():
        try:
            contestants = enter()
        except Unavailable as reason:
            entries[name] = Entry("missing", str(reason))
        except Exception as error:
            entries[name] = Entry("failed", describe(error))
        else:
            entered |= {one.name: one for one in contestants}
            entries |= {x.name: Entry("ok", "", x.device, x.setup, counts=x.counts, plan=x.plan) for x in contestants}
    for name in sorted(entered, key=lambda name: name == OURS):  # we come last, since we are never the reference
        try:
            # The answer of a later call, since the first may take another path than those that are timed.
            entered[name].prepare()
            entered[name].call()
            if (outputs := entered[name].outputs) is None:
                continue
            if expected is not None:
                entries[name] = _checked(entries[name], relative_error(outputs(), list(expected)), tolerance, reference)
            elif name == OURS:
                entries[name] = replace(entries[name], reason="no peer gave an answer to compare with")
            else:
                expected, reference = outputs(), name
        except Exception as failure:
            entries[name] = replace(entries[name], status="failed", reason=describe(failure))
    timed = {name: one for name, one in entered.items() if entries[name].status == "ok"}
    while True:
        try:
            timings = _timings(timed, seconds)
        except CallFailed as failure:
            del timed[failure.name]
            entries[failure.name] = replace(entries[failure.name], status="failed", reason=describe(failure.__cause__))
        else:
            for name, timing in timings.items():
                entries[name] = replace(entries[name], timing=timing.each_of(entered[name].repeats))
            return entries


def fastest(ways: Iterable[Callable[[], Contestant]]) -> list[Contestant]:
    """The winner of a short trial. Ways that fail are named in its setup, unless all do."""
    candidates: dict[str, Contestant] = {}
    failures: list[Exception] = []
    for way in ways:
        try:
            candidate = way()
            candidate.prepare()
            candidate.call()
        except Exception as error:
            failures.append(error)
        else:
            candidates[str(len(candidates))] = candidate
    if not candidates:
        raise failures[0]
    winner = candidates["0"]
    if len(candidates) > 1:
        timings = _timings(candidates, _TRIAL_SECONDS * len(candidates))
        winner = candidates[min(timings, key=lambda key: timings[key].median)]
    return [replace(winner, setup=winner.setup + "".join(f" (another way failed: {describe(x)})" for x in failures))]


def describe(error: BaseException | None) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}".strip()


def _timings(contestants: Mapping[str, Contestant], seconds: float) -> dict[str, Timing]:
    calls = {name: one.call for name, one in contestants.items()}
    return interleave(calls, seconds, preparations={name: one.prepare for name, one in contestants.items()})


def _checked(entry: Entry, error: float, tolerance: float, reference: str) -> Entry:
    entry = replace(entry, error=finite_or_none(error))
    if error <= tolerance:
        return entry
    how = "in shape, in an integer or in a NaN" if math.isinf(error) else f"by {error:.1e}, over {tolerance:.0e}"
    return replace(entry, status="mismatch", reason=f"its outputs differ from {reference}'s {how}")

"""One case: the contestants enter, their answers are checked, and those that are right are timed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxcl.bench.agreement import relative_error
from onnxcl.bench.contestant import Contestant, Unavailable
from onnxcl.bench.results import Entry, finite_or_none
from onnxcl.bench.timing import CallFailed, interleave
from onnxcl.errors import Error


def contest(
    entrants: Mapping[str, Callable[[], Sequence[Contestant]]],
    expected: Sequence[Any],
    tolerance: float,
    seconds: float,
) -> dict[str, Entry]:
    """Whatever goes wrong with one contestant is recorded in its entry, and the others go on."""
    entries: dict[str, Entry] = {}
    calls: dict[str, Callable[[], object]] = {}
    for name, enter in entrants.items():
        try:
            contestants = enter()
        except Unavailable as reason:
            entries[name] = Entry("missing", str(reason))
        except Exception as error:
            entries[name] = Entry("failed", describe(error))
        else:
            entries |= {contestant.name: _qualify(contestant, expected, tolerance) for contestant in contestants}
            calls |= {one.name: one.call for one in contestants if entries[one.name].status == "ok"}
    while True:
        try:
            timings = interleave(calls, seconds)
        except CallFailed as failure:
            del calls[failure.name]
            entries[failure.name] = replace(entries[failure.name], status="failed", reason=describe(failure.__cause__))
        else:
            return {name: replace(entry, timing=timings.get(name)) for name, entry in entries.items()}


def describe(error: BaseException | None) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}".strip()


def _qualify(contestant: Contestant, expected: Sequence[Any], tolerance: float) -> Entry:
    entry = Entry("ok", device=contestant.device, setup=contestant.setup, counts=contestant.counts)
    try:
        # The answer of a later call, since the first may take another path than those that are timed.
        contestant.call()
        error = relative_error(contestant.outputs(), list(expected))
    except Exception as failure:
        return replace(entry, status="failed", reason=describe(failure))
    entry = replace(entry, error=finite_or_none(error))
    if error <= tolerance:
        return entry
    how = "in shape, in an integer or in a NaN" if math.isinf(error) else f"by {error:.1e}, over {tolerance:.0e}"
    return replace(entry, status="mismatch", reason=f"its outputs differ from onnxruntime's {how}")

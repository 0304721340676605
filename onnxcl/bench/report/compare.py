"""What changed between two runs, beyond the noise.

Rounds show the noise within a run, but not that a whole machine was slower that day. A peer that ran in both does.
So a case has regressed only if it lost time both by the clock and beside its peers.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from onnxcl.bench import machine
from onnxcl.bench.contestant import OURS, OURS_WITHOUT
from onnxcl.bench.report.text import Table, lines_of, time_text
from onnxcl.bench.results import Case, Results
from onnxcl.errors import InputError

Verdict: TypeAlias = Literal["SLOWER", "BROKEN", "faster", "mended", "same", "unclear", "failing"]

TOLERANCE = 0.05
_BLIND = 0.25  # with more noise than this, "same" says little
_ERRORS = 3  # standard errors, within which a change is noise
_LIBRARIES = {"pytorch": "torch", "pytorch-eager": "torch"}  # of peers that go by another name


@dataclass(frozen=True)
class Shift:
    factor: float  # new over old
    noise: float  # the share by which it must exceed 1, or 1 exceed it, to count

    @property
    def sign(self) -> int:
        return (self.factor > 1 + self.noise) - (self.factor * (1 + self.noise) < 1)

    def __str__(self) -> str:
        return f"{self.factor - 1:+.0%} ±{self.noise:.0%}"


@dataclass(frozen=True)
class Change:
    case: str
    verdict: Verdict
    old: str
    new: str
    time: Shift | None = None
    beside_peers: Shift | None = None


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    warnings: list[str]

    @property
    def regressions(self) -> int:
        return sum(change.verdict in ("SLOWER", "BROKEN") for change in self.changes)

    def __str__(self) -> str:
        rows = [[x.case, x.old, x.new, str(x.time or "-"), str(x.beside_peers or "-"), x.verdict] for x in self.changes]
        note = "Changes of our time, ± the noise. Unclear: the clock and the peers disagree."
        table = Table([["case", "old", "new", "change", "beside peers", "verdict"], *rows], note)
        return "\n".join(
            [*lines_of(table), f"Regressions: {self.regressions} in {len(rows)} case{'s' * (len(rows) > 1)}."]
        )


def compare(old: Results, new: Results, tolerance: float = TOLERANCE) -> Comparison:
    """`tolerance` is the least change that counts, however steady the rounds were."""
    twins = _twins(old, new)
    before = _by_name((twins.get(old.device_of(case)), case) for case in old.cases)
    after = _by_name((new.device_of(case), case) for case in new.cases)
    # A case that failed before it had inputs may not know its batch size.
    for (device, _), case in list(before.items()):
        for key, other in list(after.items()):
            if key not in before and device == key[0] and _is_unsized(case, other):
                after[device, case.label] = after.pop(key)
    upgraded = {name for name, version in old.versions.items() if new.versions.get(name, version) != version}
    changes, warnings = [], list(_warnings(old, new, twins))
    for key, case in after.items():
        if (earlier := before.get(key)) is None:
            continue
        name = f"{key[1]} on {key[0]}" if new.more_hardware else key[1]
        if earlier.shapes and case.shapes and earlier.shapes != case.shapes:
            warnings.append(f"{name} is not compared, since its inputs have other shapes.")
        else:
            changes.append(_change(name, earlier, case, upgraded, tolerance))
    if not changes:
        raise InputError("The two files have no case in common. Start-up and LoadGen's runs are not compared.")
    noises = [min(x.time.noise, (x.beside_peers or x.time).noise) for x in changes if x.time and x.verdict == "same"]
    if blind := [noise for noise in noises if noise > max(_BLIND, tolerance)]:
        warnings.append(
            f"In {len(blind)} of the cases, noise of up to {max(blind):.0%} may hide a change. Use a quiet machine."
        )
    for side, own, other_side in (("old", before, after), ("new", after, before)):
        if alone := [key[1] for key in own if key not in other_side]:
            warnings.append(f"Only the {side} file has: {'; '.join(alone)}.")
    return Comparison(changes, warnings)


def _is_unsized(one: Case, other: Case) -> bool:
    is_alike = (one.model, one.precision, one.off) == (other.model, other.precision, other.off)
    return is_alike and any(case.failure and case.batch is None for case in (one, other))


def _by_name(cases: Iterable[tuple[str | None, Case]]) -> dict[tuple[str | None, str], Case]:
    """Cells that differ only in their threads or peers share a label, and are told apart by their order."""
    named, seen = {}, Counter[tuple[str | None, str]]()
    for device, case in cases:
        seen[device, case.label] += 1
        named[device, case.label + f" (#{seen[device, case.label]})" * (seen[device, case.label] > 1)] = case
    return named


def _twins(old: Results, new: Results) -> dict[str, str]:
    """The new device for each old one: that of its name, or else the next that is left."""
    alone = [[name for name in one.devices if name not in other.devices] for one, other in ((old, new), (new, old))]
    return {name: name for name in old.devices if name in new.devices} | dict(zip(*alone, strict=False))


def _warnings(old: Results, new: Results, twins: dict[str, str]) -> Iterator[str]:
    for was, is_now in twins.items():
        if differences := machine.differences(old.devices[was], new.devices[is_now]):
            yield f"The hardware differs, so a change may not be onnxcl's: {'; '.join(differences)}."
    threads = [{x.get("threads") for x in run.settings.get("cells", [run.settings])} for run in (old, new)]
    if threads[0] != threads[1]:
        yield "The two runs were given different numbers of threads."
    if changed := machine.changes(old.versions, new.versions):
        yield f"Versions differ: {'; '.join(changed)}."
    for side, results in (("old", old), ("new", new)):
        if results.remaining:
            yield f"The {side} run is unfinished: {results.remaining} of its cells have not run."


def _change(name: str, old: Case, new: Case, upgraded: set[str], tolerance: float) -> Change:
    subject = OURS_WITHOUT if new.off else OURS
    was, is_now = (time_text(case.entries.get(subject)) if case.entries else "failed" for case in (old, new))
    was_sound, is_sound = (_rounds(case, subject) and _rounds(case, OURS) for case in (old, new))
    if not (was_sound and is_sound):
        return Change(name, "BROKEN" if was_sound else "mended" if is_sound else "failing", was, is_now)
    time = _shift(_logs(old, subject, ()), _logs(new, subject, ()), tolerance)
    peers = [x for x in old.ratios if x in new.ratios and _LIBRARIES.get(x, x) not in upgraded]
    peers = [OURS] if new.off else peers
    beside = _shift(_logs(old, subject, peers), _logs(new, subject, peers), tolerance) if peers else None
    return Change(name, _verdict(time, beside or time), was, is_now, time, beside)


def _verdict(time: Shift, beside: Shift) -> Verdict:
    """Often only one of the two is steady. Then it is enough that the other shows half as much."""
    for sure, other in ((time, beside), (beside, time)):
        if sure.sign and math.log(other.factor) / math.log(sure.factor) >= 0.5:
            return "SLOWER" if sure.sign > 0 else "faster"
    return "unclear" if time.sign or beside.sign else "same"


def _rounds(case: Case, name: str) -> Sequence[float]:
    timing = case.entries[name].timing if name in case.entries else None
    return timing.round_medians if timing else ()


def _logs(case: Case, subject: str, peers: Sequence[str]) -> list[float]:
    """For each round, the logarithm of our time over that of the peers in that round, if any are named."""
    rounds = zip(*(_rounds(case, name) for name in (subject, *peers)), strict=False)
    return [math.log(ours / statistics.geometric_mean(theirs or [1])) for ours, *theirs in rounds]


def _shift(old: Sequence[float], new: Sequence[float], tolerance: float) -> Shift:
    """From the logarithms of each run's rounds. A median's variance is π/2 times that of a mean."""
    variance = sum(math.pi / 2 * statistics.variance(logs) / len(logs) for logs in (old, new) if len(logs) > 1)
    noise = max(tolerance, math.expm1(_ERRORS * math.sqrt(variance)))
    return Shift(math.exp(statistics.median(new) - statistics.median(old)), noise)

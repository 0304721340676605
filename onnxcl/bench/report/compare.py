"""What changed between two runs, beyond the noise.

Rounds show the noise within a run, but not that a whole machine was slower that day. A peer that ran in both does.
So a case has regressed only if it lost time both by the clock and beside its peers.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from onnxcl.bench import machine
from onnxcl.bench.contestant import OURS, OURS_WITHOUT
from onnxcl.bench.report.text import Table, lines_of, time_text
from onnxcl.bench.results import Case, Results, plural
from onnxcl.errors import InputError

Verdict: TypeAlias = Literal["SLOWER", "BROKEN", "faster", "mended", "same", "unclear", "failing"]

TOLERANCE = 0.05
_TOO_NOISY = 0.25  # with more noise than this, "same" says little
_STANDARD_ERRORS = 3  # within which a change is noise
_LIBRARIES = {"pytorch": "torch", "pytorch-eager": "torch"}  # of peers that go by another name


class _Key(NamedTuple):
    device: str | None  # its label in the new run; None if it has no counterpart there
    label: str


@dataclass(frozen=True)
class Shift:
    factor: float  # new over old
    noise: float  # the fraction by which it must exceed 1, or 1 exceed it, to count

    @property
    def sign(self) -> int:
        """1 if it got slower, -1 if faster, and 0 within the noise."""
        if self.factor > 1 + self.noise:
            return 1
        return -1 if self.factor * (1 + self.noise) < 1 else 0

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
        return "\n".join([*lines_of(table), f"Regressions: {self.regressions} in {plural(len(rows), 'case')}."])


def compare(old: Results, new: Results, tolerance: float = TOLERANCE) -> Comparison:
    """`tolerance` is the least change that counts, however steady the rounds were."""
    devices = _pair_devices(old, new)
    before = _by_name((devices.get(old.device_of(case)), case) for case in old.cases)
    after = _by_name((new.device_of(case), case) for case in new.cases)
    # A case that failed before it had inputs may not know its batch size.
    for old_key, case in before.items():
        for key, other in list(after.items()):
            if key not in before and key.device == old_key.device and _match_but_for_batch(case, other):
                after[_Key(key.device, case.label)] = after.pop(key)
    upgraded = {name for name, version in old.versions.items() if new.versions.get(name, version) != version}
    changes, warnings = [], list(_warnings(old, new, devices))
    for key, case in after.items():
        if (earlier := before.get(key)) is None:
            continue
        name = f"{key.label} on {key.device}" if new.more_hardware else key.label
        if earlier.shapes and case.shapes and earlier.shapes != case.shapes:
            warnings.append(f"{name} is not compared, since its inputs have other shapes.")
        else:
            changes.append(_change(name, earlier, case, upgraded, tolerance))
    if not changes:
        raise InputError("The two files have no case in common. Start-up and LoadGen's runs are not compared.")
    noises = [min(x.time.noise, (x.beside_peers or x.time).noise) for x in changes if x.time and x.verdict == "same"]
    if large := [noise for noise in noises if noise > max(_TOO_NOISY, tolerance)]:
        warnings.append(
            f"In {len(large)} of the cases, noise of up to {max(large):.0%} may hide a change. Use a quiet machine."
        )
    for side, own, other_side in (("old", before, after), ("new", after, before)):
        if alone := [key.label for key in own if key not in other_side]:
            warnings.append(f"Only the {side} file has: {'; '.join(alone)}.")
    return Comparison(changes, warnings)


def _match_but_for_batch(one: Case, other: Case) -> bool:
    is_alike = (one.model, one.precision, one.off) == (other.model, other.precision, other.off)
    return is_alike and any(case.failure and case.batch is None for case in (one, other))


def _by_name(cases: Iterable[tuple[str | None, Case]]) -> dict[_Key, Case]:
    """Cells that differ only in their threads or peers share a label, and are told apart by their order."""
    named = {}
    seen: Counter[_Key] = Counter()
    for device, case in cases:
        key = _Key(device, case.label)
        seen[key] += 1
        if seen[key] > 1:
            key = _Key(device, f"{case.label} (#{seen[key]})")
        named[key] = case
    return named


def _pair_devices(old: Results, new: Results) -> dict[str, str]:
    """The new device for each old one: that of its name, or else the next that is left."""
    pairs = {name: name for name in old.devices if name in new.devices}
    only_old = [name for name in old.devices if name not in pairs]
    only_new = [name for name in new.devices if name not in pairs]
    return pairs | dict(zip(only_old, only_new, strict=False))


def _warnings(old: Results, new: Results, devices: dict[str, str]) -> Iterator[str]:
    for was, is_now in devices.items():
        if differences := machine.differences(old.devices[was], new.devices[is_now]):
            yield f"The hardware differs, so a change may not be onnxcl's: {'; '.join(differences)}."
    if _thread_counts(old) != _thread_counts(new):
        yield "The two runs were given different numbers of threads."
    if changed := machine.changes(old.versions, new.versions):
        yield f"Versions differ: {'; '.join(changed)}."
    for side, results in (("old", old), ("new", new)):
        if results.remaining:
            yield f"The {side} run is unfinished: {results.remaining} of its cells have not run."


def _thread_counts(run: Results) -> set[int | None]:
    """A matrix has settings for each cell, and any other run has one set."""
    return {settings.get("threads") for settings in run.settings.get("cells", [run.settings])}


def _change(name: str, old: Case, new: Case, upgraded: set[str], tolerance: float) -> Change:
    subject = OURS_WITHOUT if new.off else OURS
    was, is_now = (time_text(case.entries.get(subject)) if case.entries else "failed" for case in (old, new))
    was_sound, is_sound = (_rounds(case, subject) and _rounds(case, OURS) for case in (old, new))
    if not is_sound:
        return Change(name, "BROKEN" if was_sound else "failing", was, is_now)
    if not was_sound:
        return Change(name, "mended", was, is_now)
    time = _shift(_log_times(old, subject, ()), _log_times(new, subject, ()), tolerance)
    peers = [x for x in old.ratios if x in new.ratios and _LIBRARIES.get(x, x) not in upgraded]
    peers = [OURS] if new.off else peers
    beside = _shift(_log_times(old, subject, peers), _log_times(new, subject, peers), tolerance) if peers else None
    return Change(name, _verdict(time, beside or time), was, is_now, time, beside)


def _verdict(time: Shift, beside: Shift) -> Verdict:
    """Often only one of the two is steady. Then it is enough that the other shows half as much."""
    for sure, other in ((time, beside), (beside, time)):
        if sure.sign and math.log(other.factor) / math.log(sure.factor) >= 0.5:
            return "SLOWER" if sure.sign > 0 else "faster"
    return "unclear" if time.sign or beside.sign else "same"


def _rounds(case: Case, name: str) -> Sequence[float]:
    timing = case.entry(name).timing
    return timing.round_medians if timing else ()


def _log_times(case: Case, subject: str, peers: Sequence[str]) -> list[float]:
    """For each round, the logarithm of our time over that of the peers in that round, if any are named."""
    rounds = zip(*(_rounds(case, name) for name in (subject, *peers)), strict=False)
    return [math.log(ours / statistics.geometric_mean(theirs or [1])) for ours, *theirs in rounds]


def _shift(old: Sequence[float], new: Sequence[float], tolerance: float) -> Shift:
    """`old` and `new` are the logarithms of each run's rounds. A median's variance is π/2 times that of a mean."""
    variance = sum(math.pi / 2 * statistics.variance(logs) / len(logs) for logs in (old, new) if len(logs) > 1)
    noise = max(tolerance, math.expm1(_STANDARD_ERRORS * math.sqrt(variance)))
    return Shift(math.exp(statistics.median(new) - statistics.median(old)), noise)

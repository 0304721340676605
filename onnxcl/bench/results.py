"""What a run found, as plain data, and its file format."""

import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from onnxcl.bench.catalogue import NOT_IN_MEANS, Job, text_case
from onnxcl.bench.contestant import OURS, OURS_FROM_HOST, OURS_WITHOUT, PEAK_BYTES
from onnxcl.bench.timing import Timing
from onnxcl.errors import InputError

FORMAT_VERSION = 1
NOT_SUBMITTED = "These are not MLPerf results: nobody has submitted or verified them, and they follow other rules."
_NOT_PEERS = (OURS_FROM_HOST, OURS_WITHOUT)


@dataclass(frozen=True)
class Entry:
    """How one contestant fared in one case. Only those that are "ok" have a timing."""

    status: Literal["ok", "mismatch", "failed", "missing"]
    reason: str = ""
    device: str = ""
    setup: str = ""
    error: float | None = None  # against the reference; None if there is no finite one
    timing: Timing | None = None
    counts: Mapping[str, int] = field(default_factory=dict)
    plan: str = ""  # a digest of our kernels and memory


@dataclass(frozen=True)
class Case:
    model: str
    batch: int | None
    precision: str
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    entries: Mapping[str, Entry] = field(default_factory=dict)
    failure: str = ""  # why nobody could start
    job: Job = "inference"
    moved_bytes: int = 0  # an operator's inputs and outputs, each counted once; or the weights that a token reads
    device: str = ""  # the label of its hardware; empty for that of the whole run
    off: tuple[str, ...] = ()  # optimisations. With any, we run with and without them, and no peer does

    def entry(self, name: str) -> Entry:
        """A contestant that has no entry counts as failed."""
        return self.entries.get(name, Entry("failed"))

    @property
    def label(self) -> str:
        text = label(self.model, self.batch, self.precision)
        return f"{text}, without {self.switches}" if self.off else text

    @property
    def switches(self) -> str:
        return " + ".join(self.off)

    @property
    def ok(self) -> bool:
        return not self.failure and all(entry.status in ("ok", "missing") for entry in self.entries.values())

    @property
    def bandwidths(self) -> dict[str, float]:
        """Bytes a second, for an operator or a token."""
        timings = {name: entry.timing for name, entry in self.entries.items() if entry.timing and self.moved_bytes}
        return {name: self.moved_bytes / timing.median for name, timing in timings.items()}

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours: above 1, onnxcl is faster."""
        medians = {name: entry.timing.median for name, entry in self.entries.items() if entry.timing}
        ours = medians.pop(OURS, None)
        return {name: median / ours for name, median in medians.items() if ours and name not in _NOT_PEERS}

    @property
    def memory_ratios(self) -> dict[str, float]:
        """Our peak memory over each peer's: below 1, onnxcl needs less."""
        peaks = {name: peak for name, entry in self.entries.items() if (peak := entry.counts.get(PEAK_BYTES))}
        ours = peaks.pop(OURS, None)
        return {name: ours / peak for name, peak in peaks.items() if ours and name not in _NOT_PEERS}

    @property
    def worth(self) -> float | None:
        """Our time without the optimisations that are off, over our time with them."""
        on, off = self.entry(OURS).timing, self.entry(OURS_WITHOUT).timing
        return off.median / on.median if on and off else None

    @property
    def is_unchanged(self) -> bool:
        """Whether the switches left the same kernels and memory, so that their worth is only noise."""
        on, off = self.entry(OURS).plan, self.entry(OURS_WITHOUT).plan
        return bool(on) and on == off


@dataclass(frozen=True)
class Summary:
    peer: str
    precision: str
    geometric_mean: float
    worst: float
    cases: int  # that have a ratio
    job: Job
    device: str = ""


@dataclass(frozen=True)
class Startup:
    model: str
    batch: int | None
    precision: str
    empty_cache_seconds: float
    cached_seconds: float
    onnxruntime_seconds: float
    cached_peak_bytes: float
    idle_driver_bytes: int  # the part of that which opening the device takes
    onnxruntime_peak_bytes: float
    error: float | None  # against onnxruntime; None if there is no finite one
    agrees: bool
    empty_cache_peak_bytes: int | None = None  # earlier releases did not record it

    @property
    def heading(self) -> str:
        text = label(self.model, self.batch, self.precision)
        return text if self.agrees else f"{text}: THE OUTPUTS DIFFER from those of onnxruntime"

    def __str__(self) -> str:
        text = text_case(self.model)
        result = {"token": "second token", "prompt": "first token"}[text.kind] if text else "first result"
        lines, theirs = [self.heading], self.onnxruntime_seconds
        for start, seconds in (("empty cache", self.empty_cache_seconds), ("from the cache", self.cached_seconds)):
            times = f"{seconds / theirs:.2f} times onnxruntime's {theirs:.2f} s"
            lines.append(f"{result}, {start}: {seconds:.2f} s, {times}")
        driver, theirs = self.idle_driver_bytes, self.onnxruntime_peak_bytes
        for start, peak in (("empty cache", self.empty_cache_peak_bytes), ("from the cache", self.cached_peak_bytes)):
            if peak is not None:
                lines.append(
                    f"peak memory, {start}: {(peak - driver) / 1e6:.0f} MB beside {driver / 1e6:.0f} MB of the idle "
                    f"driver, {(peak - driver) / theirs:.2f} times onnxruntime's {theirs / 1e6:.0f} MB"
                )
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Score:
    """The accuracy on labelled samples."""

    samples: int
    correct: int
    onnxruntime_correct: int
    differing: int  # predictions that are not onnxruntime's


@dataclass(frozen=True)
class LoadGenRun:
    """One scenario under MLCommons' LoadGen. A run for accuracy has a score, and LoadGen gives no verdict on it."""

    model: str
    batch: int | None  # the most samples in a call
    precision: str
    scenario: str
    status: Literal["VALID", "INVALID", "ok", "mismatch", "failed"]
    reason: str = ""
    error: float | None = None  # against onnxruntime
    attempts: int = 0  # of which this is the last
    settings: Mapping[str, float] = field(default_factory=dict)  # by LoadGen's names
    log: Mapping[str, Any] = field(default_factory=dict)  # its results, by its names
    score: Score | None = None
    notice: str = NOT_SUBMITTED

    @property
    def label(self) -> str:
        return label(self.model, self.batch, self.precision, self.scenario)

    @property
    def ok(self) -> bool:
        return self.status in ("VALID", "ok")


@dataclass(frozen=True)
class Results:
    started: str
    hardware: Mapping[str, Any]
    versions: Mapping[str, str]
    settings: Mapping[str, Any]
    cases: tuple[Case, ...] = ()
    startups: tuple[Startup, ...] = ()
    loadgen: tuple[LoadGenRun, ...] = ()
    more_hardware: tuple[Mapping[str, Any], ...] = ()  # a matrix's devices after the first
    remaining: int = 0  # cells of a matrix that have not run yet

    @property
    def ok(self) -> bool:
        verdicts = [*(x.ok for x in self.cases), *(x.agrees for x in self.startups), *(x.ok for x in self.loadgen)]
        return all(verdicts) and not self.remaining

    @property
    def has_mismatch(self) -> bool:
        statuses: list[str] = [entry.status for case in self.cases for entry in case.entries.values()]
        statuses += [run.status for run in self.loadgen]
        return "mismatch" in statuses or not all(startup.agrees for startup in self.startups)

    @property
    def devices(self) -> dict[str, Mapping[str, Any]]:
        """The hardware, by its label."""
        return {str(x.get("label") or x.get("device", "")): x for x in (self.hardware, *self.more_hardware)}

    def device_of(self, case: Case) -> str:
        return case.device or next(iter(self.devices))

    def on_device(self, device: str) -> Self:
        return replace(self, cases=tuple(case for case in self.cases if self.device_of(case) == device))

    @property
    def summaries(self) -> list[Summary]:
        groups: dict[tuple[str, str, Job, str], list[float]] = {}
        for case in self.cases:
            if case.model in NOT_IN_MEANS:
                continue
            for peer, ratio in case.ratios.items():
                groups.setdefault((peer, case.precision, case.job, case.device), []).append(ratio)
        return [
            Summary(peer, precision, statistics.geometric_mean(ratios), min(ratios), len(ratios), job, device)
            for (peer, precision, job, device), ratios in groups.items()
        ]

    def to_json(self) -> str:
        """Times are in seconds."""
        document = {"format_version": FORMAT_VERSION, "ok": self.ok, **asdict(self)}
        document["cases"] = [
            asdict(case) | {name: getattr(case, name) for name in ("ratios", "memory_ratios", "bandwidths", "worth")}
            for case in self.cases
        ]
        document["summaries"] = [asdict(summary) for summary in self.summaries]
        return json.dumps(document, indent=2, allow_nan=False)


def read_results(path: Path) -> Results:
    try:
        return parse_results(path.read_bytes())
    except OSError as error:
        raise InputError(f"'{path}' cannot be read: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"'{path}' is not a file that `onnxcl bench -o` wrote: {error}.") from error


def parse_results(content: bytes) -> Results:
    document = json.loads(content)
    if not isinstance(document, dict) or "format_version" not in document:
        raise ValueError("it has no format_version")
    if (version := document["format_version"]) != FORMAT_VERSION:
        raise ValueError(f"its format is version {version}, and this onnxcl reads {FORMAT_VERSION}. Upgrade onnxcl")
    try:
        results = pydantic.TypeAdapter(Results).validate_python(document)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    for case in results.cases:
        for timing in filter(None, (entry.timing for entry in case.entries.values())):
            if not timing.round_medians or not all(0 < x < math.inf for x in (timing.median, *timing.round_medians)):
                raise ValueError(f"a time of {case.label} is not a positive number")
    return results


def label(model: str, batch: int | None, *more: str) -> str:
    return ", ".join([f"{model}, batch {batch}" if batch else model, *more])


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def finite_or_none(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None

"""What a run found, as plain data, and its file format."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from onnxcl.bench.catalogue import ASIDES, Job
from onnxcl.bench.contestant import OURS, OURS_FROM_HOST
from onnxcl.bench.timing import Timing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Entry:
    """How one contestant fared in one case. Only those that are "ok" have a timing."""

    status: Literal["ok", "mismatch", "failed", "missing"]
    reason: str = ""
    device: str = ""
    setup: str = ""
    error: float | None = None  # against onnxruntime, or else the first peer; None if there is no finite one
    timing: Timing | None = None
    counts: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    model: str
    batch: int | None
    precision: str
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    entries: Mapping[str, Entry] = field(default_factory=dict)
    failure: str = ""  # why nobody could start
    job: Job = "inference"
    moved_bytes: int = 0  # an operator's inputs and outputs, each counted once

    @property
    def label(self) -> str:
        return ", ".join([self.model, *([f"batch {self.batch}"] if self.batch else []), self.precision])

    @property
    def ok(self) -> bool:
        return not self.failure and all(entry.status in ("ok", "missing") for entry in self.entries.values())

    @property
    def bandwidths(self) -> dict[str, float]:
        """Bytes a second, for an operator."""
        timings = {name: entry.timing for name, entry in self.entries.items() if entry.timing and self.moved_bytes}
        return {name: self.moved_bytes / timing.median for name, timing in timings.items()}

    @property
    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours: above 1, onnxcl is faster."""
        medians = {name: entry.timing.median for name, entry in self.entries.items() if entry.timing}
        ours = medians.pop(OURS, None)
        return {name: median / ours for name, median in medians.items() if ours and name != OURS_FROM_HOST}


@dataclass(frozen=True)
class Summary:
    peer: str
    precision: str
    geometric_mean: float
    worst: float
    cases: int  # that have a ratio
    job: Job


@dataclass(frozen=True)
class Results:
    started: str
    hardware: Mapping[str, Any]
    versions: Mapping[str, str]
    settings: Mapping[str, Any]
    cases: tuple[Case, ...]

    @property
    def ok(self) -> bool:
        return all(case.ok for case in self.cases)

    @property
    def summaries(self) -> list[Summary]:
        groups: dict[tuple[str, str, Job], list[float]] = {}
        for case in (case for case in self.cases if case.model not in ASIDES):
            for peer, ratio in case.ratios.items():
                groups.setdefault((peer, case.precision, case.job), []).append(ratio)
        return [
            Summary(peer, precision, statistics.geometric_mean(ratios), min(ratios), len(ratios), job)
            for (peer, precision, job), ratios in groups.items()
        ]

    def to_json(self) -> str:
        """Times are in seconds."""
        document = {"format_version": FORMAT_VERSION, "ok": self.ok, **asdict(self)}
        document["cases"] = [
            asdict(case) | {"ratios": case.ratios, "bandwidths": case.bandwidths} for case in self.cases
        ]
        document["summaries"] = [asdict(summary) for summary in self.summaries]
        return json.dumps(document, indent=2, allow_nan=False)


def finite_or_none(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None

"""The charts that some results allow. Where files repeat a measurement, the later one is drawn."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from onnxcl.bench.catalogue import ASIDES
from onnxcl.bench.contestant import COPY, OURS, OURS_FROM_HOST, OURS_WITHOUT, PRECISIONS
from onnxcl.bench.peers.registry import PEERS
from onnxcl.bench.report.figures import Curves, Figure, Ratios, Row
from onnxcl.bench.results import Case, Results, label

_JOBS = {"inference": "Inference", "training": "A training step", "bandwidth": "Single operators"}
_SERIES = (OURS, "onnxruntime", "pytorch", "openvino", *PEERS, COPY)  # each keeps its colour from chart to chart


def charts(runs: Sequence[Results]) -> dict[str, Figure]:
    """By a name for the file of each."""
    cases = [replace(case, device=run.device_of(case)) for run in runs for case in run.cases]
    gpus = {name for run in runs for name, facts in run.devices.items() if facts.get("kind") == "gpu"}
    plain, switched = [case for case in cases if not case.off], [case for case in cases if case.off]
    found: dict[str, Figure | None] = {
        f"ratios-{job}": _ratios([x for x in plain if x.job == job], job, gpus) for job in _JOBS
    }
    found |= {"optimisations": _optimisations(switched), "memory": _memory(switched), "scaling": _scaling(plain)}
    return {name: figure for name, figure in found.items() if figure}


def _ratios(cases: Sequence[Case], job: str, gpus: set[str]) -> Figure | None:
    if not any(case.ratios for case in cases):
        return None
    devices, sections = list(dict.fromkeys(case.device for case in cases)), dict[str, dict[str, Row]]()
    order = {name: n for n, name in enumerate(PRECISIONS)}
    asides = {label(case.model, case.batch) for case in cases if case.model in ASIDES}
    for case in sorted(cases, key=lambda case: (devices.index(case.device), order.get(case.precision, 0))):
        rows, name = sections.setdefault(f"{case.precision} on {case.device}", {}), label(case.model, case.batch)
        earlier = rows[name].values if name in rows and not _trouble(case, OURS) else {}
        rows[name] = Row(name, {**earlier, **case.ratios}, _trouble(case, OURS) or "no peer")
    listed = {
        heading: [*rows.values(), *_mean([x for x in rows.values() if x.label not in asides])]
        for heading, rows in sections.items()
    }
    note = "The peer's time over onnxcl's, in the same run. To the right of 1, onnxcl is faster."
    on_cpu = {
        x for case in cases if case.device in gpus for x in case.ratios if "cpu" in case.entries[x].device.lower()
    }
    if on_cpu:
        note += f" On the CPU, not the GPU: {', '.join(sorted(on_cpu))}."
    if any(asides & rows.keys() for rows in sections.values()):
        note += f" The means leave out {' and '.join(x for x in ASIDES if any(case.model == x for case in cases))}."
    return Ratios(
        f"{_JOBS[job]}: speed against other runtimes", note, _styles(x for case in cases for x in case.ratios), listed
    )


def _mean(rows: Sequence[Row]) -> Iterator[Row]:
    """Only for the peers that ran in all the timed rows, since means over different cases cannot be compared."""
    timed = [row for row in rows if row.values]
    whole = [name for name in timed[0].values if all(name in row.values for row in timed)] if len(timed) > 1 else []
    if whole:
        means = {name: statistics.geometric_mean(row.values[name] for row in timed) for name in whole}
        yield Row(f"geometric mean of {len(timed)}", means, is_total=True)


def _optimisations(cases: Sequence[Case]) -> Figure | None:
    if not cases:
        return None
    note = "The time without it over the time with it, taking turns in one process. To the right of 1, it helps."
    worths = {n: case.worth for n, case in enumerate(cases) if case.worth and not case.is_unchanged}
    return _by_switch("What each optimisation is worth", note, cases, worths)


def _memory(cases: Sequence[Case]) -> Figure | None:
    sizes = [
        [x.entries[name].counts.get("arena_bytes") if name in x.entries else 0 for name in (OURS, OURS_WITHOUT)]
        for x in cases
    ]
    changed = [(case, off / on) for case, (on, off) in zip(cases, sizes, strict=True) if on and off and on != off]
    if not changed:
        return None
    note = "The room for intermediate tensors without it, over that with it. To the right of 1, it saves memory."
    return _by_switch(
        "What each optimisation does to memory", note, [x for x, _ in changed], dict(enumerate(x for _, x in changed))
    )


def _by_switch(title: str, note: str, cases: Sequence[Case], values: Mapping[int, float]) -> Figure:
    sections: dict[str, dict[str, Row]] = {}
    for n, case in enumerate(cases):
        rows = sections.setdefault(f"{label(case.model, case.batch, case.precision)} on {case.device}", {})
        remark = _trouble(case, OURS) or _trouble(case, OURS_WITHOUT) or "no effect"
        rows[case.switches] = Row(case.switches, {"": values[n]} if n in values else {}, remark)
    return Ratios(title, note, {"": 0}, {heading: list(rows.values()) for heading, rows in sections.items()})


def _scaling(cases: Sequence[Case]) -> Figure | None:
    panels: dict[tuple[str, str], dict[str, dict[int, float]]] = {}
    for case in cases:
        for name, entry in case.entries.items():
            if case.batch and entry.timing and name != OURS_FROM_HOST:
                series = panels.setdefault((f"{case.model}, {case.precision}", case.device), {})
                series.setdefault(name, {})[case.batch] = case.batch / entry.timing.median
    panels = {headings: series for headings, series in panels.items() if len(series.get(OURS, ())) > 1}
    styles = _styles(name for series in panels.values() for name in series)
    return (
        Curves("Scaling with the batch size", "Samples a second. Higher is faster.", styles, panels) if panels else None
    )


def _trouble(case: Case, name: str) -> str:
    status = case.entries[name].status if name in case.entries else "failed"
    return "" if status == "ok" else status


def _styles(names: Iterable[str]) -> dict[str, int]:
    used = dict.fromkeys(names)
    return {name: n for n, name in enumerate(dict.fromkeys([*_SERIES, *used])) if name in used}

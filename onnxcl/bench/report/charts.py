"""Which charts to draw, and what each holds. Where files repeat a measurement, the later one is drawn."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from onnxcl.bench.catalogue import NOT_IN_MEANS
from onnxcl.bench.contestant import COPY, OURS, OURS_FROM_HOST, OURS_WITHOUT, PRECISIONS
from onnxcl.bench.operators import OPERATOR_CASES
from onnxcl.bench.peers.registry import PEERS
from onnxcl.bench.report.figures import Chart, Curves, Ratios, Row
from onnxcl.bench.results import Case, Results, label

_JOBS = {
    "inference": "Inference",
    "training": "A training step",
    "bandwidth": "Single operators",
    "text": "Language models",
}
_SERIES = (OURS, "onnxruntime", "pytorch", "openvino", *PEERS, COPY)  # each keeps its colour from chart to chart


def charts(runs: Sequence[Results]) -> dict[str, Chart]:
    """The charts that have something to show, by the stems of their files."""
    cases = [replace(case, device=run.device_of(case)) for run in runs for case in run.cases]
    gpus = {name for run in runs for name, facts in run.devices.items() if facts.get("kind") == "gpu"}
    plain, switched = [case for case in cases if not case.off], [case for case in cases if case.off]
    found: dict[str, Chart | None] = {
        f"ratios-{job}": _ratios([x for x in plain if x.job == job], job, gpus) for job in _JOBS
    }
    found |= {"optimisations": _optimisations(switched), "memory": _memory(switched), "scaling": _scaling(plain)}
    return {name: chart for name, chart in found.items() if chart}


def _ratios(cases: Sequence[Case], job: str, gpus: set[str]) -> Chart | None:
    if not any(case.ratios for case in cases):
        return None
    devices = list(dict.fromkeys(case.device for case in cases))
    order = {name: n for n, name in enumerate(PRECISIONS)}
    sections: dict[str, dict[str, Row]] = {}
    for case in sorted(cases, key=lambda case: (devices.index(case.device), order.get(case.precision, 0))):
        rows = sections.setdefault(f"{case.precision} on {case.device}", {})
        name, trouble = label(case.model, case.batch), _trouble(case, OURS)
        earlier = rows[name].values if name in rows and not trouble else {}
        rows[name] = Row(name, {**earlier, **case.ratios}, trouble or "no peer")
    left_out = {label(case.model, case.batch): case.model for case in cases if case.model in NOT_IN_MEANS}
    for rows in sections.values():
        if mean := _mean([row for row in rows.values() if row.values and row.label not in left_out]):
            rows[mean.label] = mean

    note = "The peer's time over onnxcl's, in the same run. To the right of 1, onnxcl is faster."
    gpu_cases = [case for case in cases if case.device in gpus]
    if on_cpu := {peer for case in gpu_cases for peer in case.ratios if "cpu" in case.entries[peer].device.lower()}:
        note += f" On the CPU, not the GPU: {', '.join(sorted(on_cpu))}."
    if left_out:
        kinds = ("single operators" if name in OPERATOR_CASES else name for name in left_out.values())
        note += f" The means leave out {' and '.join(dict.fromkeys(kinds))}."
    styles = _styles(peer for case in cases for peer in case.ratios)
    listed = {heading: list(rows.values()) for heading, rows in sections.items()}
    return Ratios(f"{_JOBS[job]}: speed against other runtimes", note, styles, listed)


def _mean(rows: Sequence[Row]) -> Row | None:
    """The mean of each peer that ran in all the rows. Means over different cases could not be compared."""
    if len(rows) < 2:
        return None
    peers = [name for name in rows[0].values if all(name in row.values for row in rows)]
    means = {name: statistics.geometric_mean(row.values[name] for row in rows) for name in peers}
    return Row(f"geometric mean of {len(rows)}", means, is_total=True) if means else None


def _optimisations(cases: Sequence[Case]) -> Chart | None:
    note = "The time without it over the time with it, taking turns in one process. To the right of 1, it helps."
    return _by_switch("What each optimisation is worth", note, cases, lambda x: None if x.is_unchanged else x.worth)


def _memory(cases: Sequence[Case]) -> Chart | None:
    def ratio(case: Case) -> float | None:
        on, off = (case.entry(name).counts.get("arena_bytes") for name in (OURS, OURS_WITHOUT))
        return off / on if on and off and on != off else None

    note = "The room for intermediate tensors without it, over that with it. To the right of 1, it saves memory."
    return _by_switch("What each optimisation does to memory", note, list(filter(ratio, cases)), ratio)


def _by_switch(title: str, note: str, cases: Sequence[Case], ratio: Callable[[Case], float | None]) -> Chart | None:
    if not cases:
        return None
    sections: dict[str, dict[str, Row]] = {}
    for case in cases:
        rows = sections.setdefault(f"{label(case.model, case.batch, case.precision)} on {case.device}", {})
        value, remark = ratio(case), _trouble(case, OURS) or _trouble(case, OURS_WITHOUT) or "no effect"
        rows[case.switches] = Row(case.switches, {"": value} if value else {}, remark)
    return Ratios(title, note, {"": 0}, {heading: list(rows.values()) for heading, rows in sections.items()})


def _scaling(cases: Sequence[Case]) -> Chart | None:
    panels: dict[tuple[str, str], dict[str, dict[int, float]]] = {}
    for case in cases:
        for name, entry in case.entries.items():
            if case.batch and entry.timing and name != OURS_FROM_HOST:
                series = panels.setdefault((f"{case.model}, {case.precision}", case.device), {})
                series.setdefault(name, {})[case.batch] = case.batch / entry.timing.median
    panels = {headings: series for headings, series in panels.items() if len(series.get(OURS, ())) > 1}
    if not panels:
        return None
    styles = _styles(name for series in panels.values() for name in series)
    return Curves("Scaling with the batch size", "Samples a second. Higher is faster.", styles, panels)


def _trouble(case: Case, name: str) -> str:
    status = case.entry(name).status
    return "" if status == "ok" else status


def _styles(names: Iterable[str]) -> dict[str, int]:
    used = dict.fromkeys(names)
    return {name: n for n, name in enumerate(dict.fromkeys([*_SERIES, *used])) if name in used}

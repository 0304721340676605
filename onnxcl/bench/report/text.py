"""Results as text for people."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxcl.bench.catalogue import ASIDES
from onnxcl.bench.contestant import COPY, OURS, OURS_FROM_HOST, OURS_WITHOUT
from onnxcl.bench.results import NOT_SUBMITTED, Case, Entry, LoadGenRun, Results


class Table(NamedTuple):
    rows: list[list[str]]  # the first has the headings
    note: str


def report(results: Results) -> str:
    """Plain text of its natural width, since it is often read from a log."""
    sections: list[Iterable[str]] = []
    for device in dict.fromkeys(map(results.device_of, results.cases)):
        part = replace(results, cases=tuple(case for case in results.cases if results.device_of(case) == device))
        sections += [[f"== {device} =="] if results.more_hardware else [], contestants(part.cases)]
        sections += [*map(lines_of, tables(part.cases)), summaries(part), problems(part.cases)]
    sections.append(map(str, results.startups))
    if results.loadgen:
        sections.append([*map(loadgen_line, results.loadgen), NOT_SUBMITTED])
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines)))


def tables(cases: Sequence[Case]) -> Iterator[Table]:
    """Of one device."""
    with_peers = [case for case in cases if not case.off]
    for job in dict.fromkeys(case.job for case in with_peers):
        yield _table([case for case in with_peers if case.job == job])
    if switched := [case for case in cases if case.off]:
        yield _switches(switched)


def loadgen_line(run: LoadGenRun) -> str:
    tries = f" at attempt {run.attempts}" if run.attempts > 1 else ""
    return ". ".join(filter(None, [f"{run.label}: {run.status}{tries}", _loadgen_figures(run), run.reason]))


def _loadgen_figures(run: LoadGenRun) -> str:
    if score := run.score:
        return (
            f"Accuracy {score.correct / score.samples:.2%}, {score.correct} of {score.samples}; "
            f"onnxruntime has {score.onnxruntime_correct}, and {score.differing} of its predictions differ"
        )
    if not (log := run.log):
        return ""
    if run.scenario == "Offline":
        return f"{log['result_samples_per_second']:.1f} samples/s"
    if run.scenario == "SingleStream":
        # LoadGen's own figure is this cautious estimate, which it gives only with enough queries.
        latency = log.get("early_stopping_latency_ss") or log["result_90.00_percentile_latency_ns"]
        return f"90th percentile latency {latency / 1e6:.3f} ms over {log['result_query_count']} queries"
    return (
        f"{log['result_completed_samples_per_sec']:.1f} samples/s, 99th percentile latency "
        f"{log['result_99.00_percentile_latency_ns'] / 1e6:.2f} ms, "
        f"bound {run.settings['server_target_latency_ns'] / 1e6:.4g} ms"
    )


def progress(case: Case) -> str:
    """One line on a case that has just ended."""
    parts = [f"{name} {time_text(entry)}" for name, entry in case.entries.items()]
    return f"{case.label}: {f'failed: {case.failure}' if case.failure else ', '.join(parts)}"


def contestants(cases: Sequence[Case]) -> Iterator[str]:
    yield from _grouped(
        (f"{name} ran on {entry.device}: {entry.setup}", case, name)
        for case in cases
        for name, entry in case.entries.items()
        if entry.device
    )


def problems(cases: Sequence[Case]) -> Iterator[str]:
    verbs = {"missing": "is missing", "mismatch": "was not timed", "failed": "failed", "ok": "was not checked"}
    yield from (f"{case.label} failed: {case.failure}" for case in cases if case.failure)
    yield from _grouped(
        (f"{name} {verbs[entry.status]}: {entry.reason}" if entry.reason else "", case, name)
        for case in cases
        for name, entry in case.entries.items()
    )


def _grouped(remarks: Iterable[tuple[str, Case, str]]) -> Iterator[str]:
    """Each remark once, with its cases unless it is all that there is to say about that contestant."""
    by_name: dict[str, dict[str, list[str]]] = {}
    for text, case, name in remarks:
        by_name.setdefault(name, {}).setdefault(text, []).append(case.label)
    for texts in by_name.values():
        for text, labels in texts.items():
            if text:
                yield text if len(texts) == 1 else f"{text} [{'; '.join(labels)}]"


def _table(cases: Sequence[Case]) -> Table:
    names = list(dict.fromkeys(name for case in cases for name in case.entries))
    peers = [name for name in names if name not in (OURS, OURS_FROM_HOST, COPY)]
    own = [OURS, *([OURS_FROM_HOST] if OURS_FROM_HOST in names else [])]
    rows = [["model", "batch", "precision", *own, *(x for peer in peers for x in (peer, "ratio"))]]
    is_bandwidth = cases[0].job == "bandwidth"
    rows[0] += [*["GB/s", "copy GB/s", "share"] * is_bandwidth, "error", "launches", "arena MB"]
    for case in cases:
        ours = case.entries.get(OURS, Entry("failed"))
        row = [case.model, str(case.batch or "-"), case.precision, time_text(ours)]
        row += [time_text(case.entries.get(name)) for name in own[1:]]
        for peer in peers:
            row += [time_text(case.entries.get(peer)), f"{case.ratios[peer]:.2f}" if peer in case.ratios else "-"]
        if is_bandwidth:
            row += [f"{case.bandwidths[name] / 1e9:.1f}" if name in case.bandwidths else "-" for name in (OURS, COPY)]
            row += [f"{case.ratios[COPY]:.0%}" if COPY in case.ratios else "-"]
        row += ["-" if ours.error is None else f"{ours.error:.0e}", str(ours.counts.get("launches", "-"))]
        rows.append([*row, f"{ours.counts['arena_bytes'] / 1e6:.1f}" if "arena_bytes" in ours.counts else "-"])
    return Table(
        rows,
        "Medians, ± half the interquartile range. A ratio is the peer's time over ours: above 1, onnxcl is faster.",
    )


def _switches(cases: Sequence[Case]) -> Table:
    rows = [["model", "batch", "precision", "optimisation", "with", "without", "worth", "launches", "arena MB"]]
    for case in cases:
        pair = [case.entries.get(name, Entry("failed")) for name in (OURS, OURS_WITHOUT)]
        worth = "no effect" if case.is_unchanged else f"{case.worth:.2f}" if case.worth else "-"
        counts = [
            " to ".join(f"{entry.counts[key] / unit:.{digits}f}" for entry in pair)
            if all(key in entry.counts for entry in pair)
            else "-"
            for key, unit, digits in (("launches", 1, 0), ("arena_bytes", 1e6, 1))
        ]
        rows.append(
            [case.model, str(case.batch or "-"), case.precision, case.switches, *map(time_text, pair), worth, *counts]
        )
    return Table(
        rows, "The worth is the time without over the time with. No effect: the kernels and the memory are the same."
    )


def lines_of(table: Table) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*table.rows, strict=True))
    for model, *cells in table.rows:
        yield "  ".join([model.ljust(first), *map(str.rjust, cells, widths)])
    yield table.note


def summaries(results: Results) -> Iterator[str]:
    counted = [case for case in results.cases if case.model not in ASIDES and not case.off]
    for summary in results.summaries:
        total = sum((case.precision, case.job) == (summary.precision, summary.job) for case in counted)
        job = "" if summary.job == "inference" else f" {summary.job}"
        yield (
            f"Against {summary.peer} in {summary.precision}{job}: geometric mean {summary.geometric_mean:.2f}, "
            f"worst {summary.worst:.2f}, over {summary.cases} of {total} case{'s' * (total > 1)}"
        )


def time_text(entry: Entry | None) -> str:
    if entry is None or entry.timing is None:
        return entry.status if entry else "-"
    milliseconds = entry.timing.median * 1e3
    return f"{milliseconds:.{3 if milliseconds < 1 else 2 if milliseconds < 100 else 0}f} ms ±{entry.timing.spread:.0%}"

"""Results as text for people."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from onnxcl.bench.catalogue import NOT_IN_MEANS
from onnxcl.bench.contestant import COPY, OURS, OURS_FROM_HOST, OURS_WITHOUT, PEAK_BYTES
from onnxcl.bench.report.cliffs import cliffs
from onnxcl.bench.results import NOT_SUBMITTED, Case, Entry, LoadGenRun, Results, plural

_Cell = tuple[str, str]  # the heading of its column, and its text


class Table(NamedTuple):
    rows: list[list[str]]  # the first has the headings
    note: str


def report(results: Results) -> str:
    """Plain text of its natural width, since it is often read from a log."""
    sections: list[Iterable[str]] = []
    for device in dict.fromkeys(map(results.device_of, results.cases)):
        part = results.on_device(device)
        if results.more_hardware:
            sections.append([f"== {device} =="])
        sections.append(contestants(part.cases))
        sections += [*map(lines_of, tables(part.cases)), summaries(part), problems(part.cases), cliffs(part.cases)]
    sections.append(map(str, results.startups))
    if results.loadgen:
        sections.append([*map(loadgen_line, results.loadgen), NOT_SUBMITTED])
    paragraphs = ["\n".join(lines) for lines in sections]
    return "\n\n".join(filter(None, paragraphs))


def tables(cases: Sequence[Case]) -> Iterator[Table]:
    """A table for each job, and one of the switches. The cases are those of one device."""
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


def progress(results: Results) -> str:
    """One line on the measurement that has just ended."""
    if results.loadgen:
        return loadgen_line(results.loadgen[-1])
    if results.startups:
        return f"{results.startups[-1].heading}: {results.startups[-1].cached_seconds:.2f} s"
    case = results.cases[-1]
    if case.failure:
        return f"{case.label}: failed: {case.failure}"
    return f"{case.label}: " + ", ".join(f"{name} {time_text(entry)}" for name, entry in case.entries.items())


def contestants(cases: Sequence[Case]) -> Iterator[str]:
    return _grouped(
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
    names = dict.fromkeys(name for case in cases for name in case.entries)
    peers = [name for name in names if name not in (OURS, OURS_FROM_HOST, COPY)]
    with_peaks = [name for name in names if any(PEAK_BYTES in case.entry(name).counts for case in cases)]
    rows = []
    for case in cases:
        ours = case.entry(OURS)
        cells = [*_case_cells(case), (OURS, time_text(ours))]
        if OURS_FROM_HOST in names:
            cells.append((OURS_FROM_HOST, time_text(case.entries.get(OURS_FROM_HOST))))
        for peer in peers:
            cells += [(peer, time_text(case.entries.get(peer))), ("ratio", _number(case.ratios.get(peer), ".2f"))]
        if case.job == "bandwidth" or COPY in names:
            cells += [
                ("GB/s", _number(case.bandwidths.get(OURS), ".1f", 1e9)),
                ("copy GB/s", _number(case.bandwidths.get(COPY), ".1f", 1e9)),
                ("share", _number(case.ratios.get(COPY), ".0%")),
            ]
        cells.append(("error", _number(ours.error, ".0e")))
        rows.append([*cells, *(_peak_cells(case, with_peaks) if with_peaks else _count_cells(ours))])
    note = "Medians, ± half the interquartile range. A ratio is the peer's time over ours: above 1, onnxcl is faster."
    if with_peaks:
        note += " MB are the peak of device memory, and memory is ours over the peer's: below 1, onnxcl needs less."
    return _tabulate(rows, note)


def _peak_cells(case: Case, names: Sequence[str]) -> Iterator[_Cell]:
    for name in names:
        yield f"{name} MB", _number(case.entry(name).counts.get(PEAK_BYTES), ".0f", 1e6)
        if name != OURS:
            yield "memory", _number(case.memory_ratios.get(name), ".2f")


def _switches(cases: Sequence[Case]) -> Table:
    rows = []
    for case in cases:
        on, off = case.entry(OURS), case.entry(OURS_WITHOUT)
        worth = "no effect" if case.is_unchanged else _number(case.worth, ".2f")
        cells = [("optimisation", case.switches), ("with", time_text(on)), ("without", time_text(off))]
        rows.append([*_case_cells(case), *cells, ("worth", worth), *_count_cells(on, off)])
    note = "The worth is the time without over the time with. No effect: the kernels and the memory are the same."
    return _tabulate(rows, note)


def _case_cells(case: Case) -> list[_Cell]:
    return [("model", case.model), ("batch", str(case.batch or "-")), ("precision", case.precision)]


def _count_cells(*entries: Entry) -> list[_Cell]:
    """The launches and the memory of one entry, or how they change from one entry to another."""
    launches = [_number(entry.counts.get("launches"), ".0f") for entry in entries]
    arenas = [_number(entry.counts.get("arena_bytes"), ".1f", 1e6) for entry in entries]
    columns = {"launches": launches, "arena MB": arenas}
    return [(heading, "-" if "-" in texts else " to ".join(texts)) for heading, texts in columns.items()]


def _number(value: float | None, spec: str, unit: float = 1) -> str:
    return "-" if value is None else format(value / unit, spec)


def _tabulate(rows: Sequence[Sequence[_Cell]], note: str) -> Table:
    headings = [heading for heading, _ in rows[0]]
    return Table([headings, *([text for _, text in row] for row in rows)], note)


def lines_of(table: Table) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*table.rows, strict=True))
    for model, *cells in table.rows:
        yield "  ".join([model.ljust(first), *map(str.rjust, cells, widths)])
    yield table.note


def summaries(results: Results) -> Iterator[str]:
    counted = [case for case in results.cases if case.model not in NOT_IN_MEANS and not case.off]
    for summary in results.summaries:
        total = sum((case.precision, case.job) == (summary.precision, summary.job) for case in counted)
        job = "" if summary.job == "inference" else f" {summary.job}"
        yield (
            f"Against {summary.peer} in {summary.precision}{job}: geometric mean {summary.geometric_mean:.2f}, "
            f"worst {summary.worst:.2f}, over {summary.cases} of {plural(total, 'case')}"
        )


def time_text(entry: Entry | None) -> str:
    if entry is None:
        return "-"
    if entry.timing is None:
        return entry.status
    milliseconds, digits = entry.timing.median * 1e3, 0
    if milliseconds < 1:
        digits = 3
    elif milliseconds < 100:
        digits = 2
    return f"{milliseconds:.{digits}f} ms ±{entry.timing.spread:.0%}"

"""Results as text for people."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnxcl.bench.catalogue import ASIDES
from onnxcl.bench.contestant import COPY, OURS, OURS_FROM_HOST
from onnxcl.bench.results import Case, Entry, Results


def report(results: Results) -> str:
    """Plain text of its natural width, since it is often read from a log."""
    jobs = dict.fromkeys(case.job for case in results.cases)
    tables = [_table([case for case in results.cases if case.job == job]) for job in jobs]
    sections = (_contestants(results.cases), *tables, _summaries(results), _problems(results.cases))
    return "\n\n".join(text for lines in sections if (text := "\n".join(lines)))


def progress(case: Case) -> str:
    """One line on a case that has just ended."""
    parts = [f"{name} {_time(entry)}" for name, entry in case.entries.items()]
    return f"{case.label}: {'failed' if case.failure else ', '.join(parts)}"


def _contestants(cases: Sequence[Case]) -> Iterator[str]:
    yield from _grouped(
        (f"{name} ran on {entry.device}: {entry.setup}", case, name)
        for case in cases
        for name, entry in case.entries.items()
        if entry.device
    )


def _problems(cases: Sequence[Case]) -> Iterator[str]:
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


def _table(cases: Sequence[Case]) -> Iterator[str]:
    names = list(dict.fromkeys(name for case in cases for name in case.entries))
    peers = [name for name in names if name not in (OURS, OURS_FROM_HOST, COPY)]
    own = [OURS, *([OURS_FROM_HOST] if OURS_FROM_HOST in names else [])]
    rows = [["model", "batch", "precision", *own, *(x for peer in peers for x in (peer, "ratio"))]]
    is_bandwidth = cases[0].job == "bandwidth"
    rows[0] += [*["GB/s", "copy GB/s", "share"] * is_bandwidth, "error", "launches", "arena MB"]
    for case in cases:
        ours = case.entries.get(OURS, Entry("failed"))
        row = [case.model, str(case.batch or "-"), case.precision, _time(ours)]
        row += [_time(case.entries.get(name)) for name in own[1:]]
        for peer in peers:
            row += [_time(case.entries.get(peer)), f"{case.ratios[peer]:.2f}" if peer in case.ratios else "-"]
        if is_bandwidth:
            row += [f"{case.bandwidths[name] / 1e9:.1f}" if name in case.bandwidths else "-" for name in (OURS, COPY)]
            row += [f"{case.ratios[COPY]:.0%}" if COPY in case.ratios else "-"]
        row += ["-" if ours.error is None else f"{ours.error:.0e}", str(ours.counts.get("launches", "-"))]
        rows.append([*row, f"{ours.counts['arena_bytes'] / 1e6:.1f}" if "arena_bytes" in ours.counts else "-"])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for model, *cells in rows:
        yield "  ".join([model.ljust(first), *map(str.rjust, cells, widths)])
    yield "Medians, ± half the interquartile range. A ratio is the peer's time over ours: above 1, onnxcl is faster."


def _summaries(results: Results) -> Iterator[str]:
    counted = [case for case in results.cases if case.model not in ASIDES]
    for summary in results.summaries:
        total = sum((case.precision, case.job) == (summary.precision, summary.job) for case in counted)
        job = "" if summary.job == "inference" else f" {summary.job}"
        yield (
            f"Against {summary.peer} in {summary.precision}{job}: geometric mean {summary.geometric_mean:.2f}, "
            f"worst {summary.worst:.2f}, over {summary.cases} of {total} case{'s' * (total > 1)}"
        )


def _time(entry: Entry | None) -> str:
    if entry is None or entry.timing is None:
        return entry.status if entry else "-"
    milliseconds = entry.timing.median * 1e3
    return f"{milliseconds:.{3 if milliseconds < 1 else 2 if milliseconds < 100 else 0}f} ms ±{entry.timing.spread:.0%}"

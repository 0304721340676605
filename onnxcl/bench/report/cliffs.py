"""The operators that are much slower than onnxruntime's, or whose time outgrows their size."""

from collections.abc import Iterator, Mapping, Sequence

from onnxcl.bench.catalogue import FIXED_COST
from onnxcl.bench.contestant import OURS
from onnxcl.bench.operators import OPERATOR_CASES, PREFIX, SCALES
from onnxcl.bench.results import Case

_PEER = "onnxruntime"
_SLOWER = 3
_GROWTH = 2 * SCALES["large"]  # the large size often leaves a cache that the small one fits

_Times = Mapping[str, tuple[float, float]]  # ours and the peer's, by case


def cliffs(cases: Sequence[Case]) -> Iterator[str]:
    """The cases are those of one device."""
    for precision in dict.fromkeys(case.precision for case in cases):
        times = {
            case.model: (ours.median, theirs.median)
            for case in cases
            if case.precision == precision
            and (ours := case.entry(OURS).timing)
            and (theirs := case.entry(_PEER).timing)
        }
        fixed = times.get(FIXED_COST, (0.0, 0.0))
        if times := {name: pair for name, pair in times.items() if name in OPERATOR_CASES}:
            aside = max(fixed[0] - fixed[1], 0.0)
            heading = f"Beyond {_SLOWER} times {_PEER}'s time in {precision}, {aside * 1e3:.3f} ms of a call aside"
            yield from _listed(heading, _slow(times, aside))
            yield from _listed(f"Beyond {_GROWTH} times the time for {SCALES['large']} times the size", _steep(times))


def _slow(times: _Times, aside: float) -> Iterator[tuple[float, str]]:
    for name, (ours, theirs) in times.items():
        if (factor := (ours - aside) / theirs) > _SLOWER:
            yield factor, f"{name}, {ours * 1e3:.3f} ms against {theirs * 1e3:.3f}"


def _steep(times: _Times) -> Iterator[tuple[float, str]]:
    for name, (ours, theirs) in times.items():
        case = OPERATOR_CASES[name]
        if (small := times.get(str(case._replace(size="small")))) and (factor := ours / small[0]) > _GROWTH:
            yield factor, f"{PREFIX}{case.row}, against {theirs / small[1]:.1f} in {_PEER}"


def _listed(heading: str, found: Iterator[tuple[float, str]]) -> list[str]:
    lines = [f"{factor:8.1f}  {text}" for factor, text in sorted(found, reverse=True)]
    return [f"{heading}: {len(lines) or 'none'}", *lines]

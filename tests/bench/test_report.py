"""Ratios, means and the report, from made-up times."""

import json

import pytest

from onnxcl.bench.report.text import report
from onnxcl.bench.results import Case, Entry, Results
from onnxcl.bench.timing import Timing


def timed(milliseconds, device="abacus", **counts):
    return Entry("ok", "", device, "by hand", 1e-6, Timing.of([[milliseconds / 1000]]), counts)


def case(model, precision="fp32", **entries):
    return Case(model, 1, precision, entries={name.replace("_", "."): entry for name, entry in entries.items()})


def results(*cases):
    return Results("today", {}, {}, {}, cases)


MIXED = results(
    case("won", onnxcl=timed(1, launches=57, arena_bytes=9_600_000), onnxcl_run=timed(3), peer=timed(8, "slate")),
    case("lost", onnxcl=timed(4), peer=timed(2, "slate")),
    case("lost", "fp16", onnxcl=timed(1), peer=timed(5, "slate")),
    case("wrong", onnxcl=Entry("mismatch", "it differs"), peer=timed(2, "slate")),
    case("alone", onnxcl=timed(1), peer=Entry("missing", "it lacks Foo")),
    Case("broken", None, "fp32", failure="no such thing"),
)


def test_a_ratio_is_the_peers_time_over_ours():
    assert [one.ratios for one in MIXED.cases] == [{"peer": 8}, {"peer": 0.5}, {"peer": 5}, {}, {}, {}]


def test_each_precision_has_its_own_geometric_mean():
    found = [(s.precision, s.geometric_mean, s.worst, s.cases) for s in MIXED.summaries]
    assert found == [("fp32", pytest.approx(2), 0.5, 2), ("fp16", pytest.approx(5), 5, 1)]


def test_a_missing_peer_is_no_failure_but_a_mismatch_is():
    assert [one.ok for one in MIXED.cases] == [True, True, True, False, True, False]
    assert not MIXED.ok


@pytest.mark.parametrize(
    "line",
    [
        "peer ran on slate: by hand",
        "won 1 fp32 1.00 ms ±0% 3.00 ms ±0% 8.00 ms ±0% 8.00 1e-06 57 9.6",
        "wrong 1 fp32 mismatch - 2.00 ms ±0% - - - -",
        "Against peer in fp32: geometric mean 2.00, worst 0.50, over 2 of 5 cases",
        "onnxcl was not timed: it differs [wrong, batch 1, fp32]",
        "peer is missing: it lacks Foo [alone, batch 1, fp32]",
        "broken, fp32 failed: no such thing",
    ],
)
def test_the_report_says(line):
    assert line.split() in [text.split() for text in report(MIXED).splitlines()]


def test_the_json_has_a_version_and_times_in_seconds():
    document = json.loads(MIXED.to_json())
    assert (document["format_version"], document["ok"]) == (1, False)
    assert document["cases"][0]["entries"]["peer"]["timing"]["median"] == 0.008
    assert document["cases"][0]["ratios"] == {"peer": 8}

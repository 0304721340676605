"""Stored results, and what counts as a regression."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from onnxcl.bench.report.compare import compare
from onnxcl.bench.results import Case, Entry, parse_results
from tests.bench.made_up import case, results, timed


def steady(milliseconds):
    return timed(*(milliseconds * x for x in (0.99, 1, 1.01, 1, 1)))


BEFORE = case("net", onnxcl=steady(10), peer=steady(20))


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        (case("net", onnxcl=steady(11), peer=steady(20)), "SLOWER"),
        (case("net", onnxcl=steady(11)), "SLOWER"),
        (case("net", onnxcl=steady(10.4), peer=steady(20)), "same"),
        (case("net", onnxcl=timed(10, 12, 11, 12, 10), peer=steady(20)), "same"),
        (case("net", onnxcl=timed(9, 18, 12, 15, 10.8), peer=timed(15, 30, 20, 25, 18)), "SLOWER"),
        (case("net", onnxcl=steady(12), peer=timed(15, 30, 20, 25, 18)), "SLOWER"),
        (case("net", onnxcl=steady(13), peer=steady(26)), "unclear"),
        (case("net", onnxcl=steady(10), peer=steady(15)), "unclear"),
        (case("net", onnxcl=steady(8), peer=steady(20)), "faster"),
        (case("net", onnxcl=Entry("mismatch"), peer=steady(20)), "BROKEN"),
        (Case("net", None, "fp32", failure="it crashed before it knew its batch"), "BROKEN"),
    ],
)
def test_a_regression_is_beyond_the_noise_and_not_shared_by_the_peers(after, verdict):
    comparison = compare(results(BEFORE), results(after))
    assert [change.verdict for change in comparison.changes] == [verdict]
    assert (comparison.regressions, comparison.warnings) == (verdict.isupper(), [])


def test_noise_that_could_hide_a_regression_is_a_warning():
    [warning] = compare(results(BEFORE), results(case("net", onnxcl=timed(9, 15, 12, 20, 10)))).warnings
    assert "may hide a change" in warning


def test_a_peer_of_another_version_excuses_nothing():
    after = case("net", onnxcl=steady(13), peer=steady(26))
    assert compare(results(BEFORE, peer="1"), results(after, peer="2")).regressions == 1


def test_each_device_is_compared_with_itself():
    def run(first, second, slow):
        cases = [case("net", device=name, onnxcl=steady(50 if name == slow else 10)) for name in (first, second)]
        return replace(results(*cases, device=first), more_hardware=({"label": second, "device": second},))

    assert [x.verdict for x in compare(run("a", "b", "a"), run("b", "a", "a")).changes] == ["same", "same"]


def test_the_status_is_for_scripts_and_other_hardware_is_a_warning(command):
    Path("old.json").write_text(results(BEFORE, case("gone", onnxcl=steady(1))).to_json())
    Path("new.json").write_text(results(case("net", onnxcl=steady(12)), device="slate").to_json())
    status, out, err = command("--compare old.json new.json")
    assert status == 1
    assert "+20% ±5%" in out
    assert "device was abacus and is slate" in err
    assert "Only the old file has: gone" in err
    status, out, _ = command("--compare old.json new.json --tolerance 25 --json")
    assert (status, json.loads(out)["regressions"]) == (0, 0)


def test_results_come_back_as_they_were_written():
    written = results(BEFORE, case("net", off=("fusion",), onnxcl=timed(1, launches=2), onnxcl_off=timed(2)))
    assert parse_results(written.to_json().encode()) == written


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[]", "no format_version"),
        ('{"format_version": 2}', "Upgrade onnxcl"),
        (results(BEFORE).to_json()[:200], "not a file that `onnxcl bench -o` wrote"),
        (results(BEFORE).to_json().replace('"median": 0.01', '"median": 0'), "not a positive number"),
        (results(BEFORE).to_json().replace('"batch": 1', '"batch": "x"'), "cases.0.batch"),
        (results(case("other", onnxcl=steady(1))).to_json(), "no case in common"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_compared_is_a_failure(command, text, words):
    Path("old.json").write_text(results(BEFORE).to_json())
    Path("new.json").write_text(text)
    status, _, err = command("--compare old.json new.json")
    assert status == 2
    assert words in err


def test_cells_that_share_a_label_are_each_compared():
    slower = case("net", onnxcl=steady(100), peer=steady(20))
    comparison = compare(results(BEFORE, BEFORE), results(slower, BEFORE))
    assert [change.verdict for change in comparison.changes] == ["SLOWER", "same"]

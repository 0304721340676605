"""Training steps and the bandwidth of operators."""

import json
from functools import partial

import numpy as np
import pytest

import onnxcl
from onnxcl.bench.catalogue import members
from onnxcl.bench.contest import contest, fastest
from onnxcl.bench.contestant import OURS, Conditions, Contestant
from onnxcl.bench.peers.onnxruntime import expected_outputs
from onnxcl.bench.peers.registry import PEERS
from onnxcl.bench.report.text import report
from onnxcl.bench.suite import Settings, run_suite
from onnxcl.bench.timing import Timing
from onnxcl.bench.training import stepping
from onnxcl.bench.workload import load_model, make_workload
from onnxcl.models.core_operators import CORE_OPERATORS


def answering(name, value):
    return lambda: [Contestant(name, "abacus", "by hand", lambda: None, lambda: [np.float32([value])])]


def test_without_an_expected_answer_we_are_held_to_the_first_peer():
    entrants = {OURS: answering(OURS, 2), "first": answering("first", 1), "second": answering("second", 1)}
    entries = contest(entrants, None, 1e-4, 1e-9)
    assert [entry.status for entry in entries.values()] == ["mismatch", "ok", "ok"]
    assert "from first's" in entries[OURS].reason


def test_an_answer_that_nobody_could_check_says_so():
    entry = contest({OURS: answering(OURS, 2)}, None, 1e-4, 1e-9)[OURS]
    assert (entry.status, entry.error, entry.reason) == ("ok", None, "no peer gave an answer to compare with")


def test_a_way_that_fails_does_not_take_the_others_with_it():
    broken = partial(Contestant, "x", "abacus", "broken", lambda: 1 / 0, None)
    [winner] = fastest([broken, partial(Contestant, "x", "abacus", "sound", lambda: None, None)])
    assert winner.setup == "sound (another way failed: ZeroDivisionError: division by zero)"
    with pytest.raises(ZeroDivisionError):
        fastest([broken])


def test_the_first_losses_are_the_answer_and_a_block_is_reported_per_step():
    contestant = stepping("x", "abacus", "by hand", iter(range(100)).__next__, repeats=5)
    assert contestant.call() == 3 + 5 - 1
    np.testing.assert_array_equal(contestant.outputs(), [[0, 1, 2]])
    assert Timing.of([[10.0], [10.0]]).each_of(contestant.repeats) == Timing(2, 2, 2, 2, 10, (2, 2))


def test_a_group_brings_its_batch_sizes_unless_others_are_asked_for():
    assert ("bert-base", (1, 32)) in members(["suite:gpu"], [None])
    assert members(["train:all", "a.onnx"], [2]) == [
        (x, [2]) for x in ("train:vgg16-32", "train:resnet18-32", "a.onnx")
    ]


@pytest.mark.parametrize("peer", ["tensorflow", "pytorch"])
@pytest.mark.parametrize("name", CORE_OPERATORS)
def test_a_peer_computes_the_stored_graph_and_its_bytes_are_counted_once(name, peer):
    pytest.importorskip(PEERS[peer].library)
    workload = make_workload(f"op:{name}", load_model(f"op:{name}"), 2)
    device = next(device for device in onnxcl.devices() if device.kind == "cpu")
    [contestant] = PEERS[peer](workload, Conditions(device, "fp32", None))
    expected = expected_outputs(workload, 1)
    for actual, wanted in zip(contestant.outputs(), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
    assert workload.moved_bytes == sum(x.nbytes for x in (*workload.feed.values(), *expected))


def test_an_operator_is_reported_as_a_share_of_a_copy():
    *_, results = run_suite(Settings(["op:SplitV"], [1], ["fp16", "tf32"], seconds=1e-9), "cpu")
    [case] = json.loads(results.to_json())["cases"]
    assert (results.ok, case["precision"], case["entries"][OURS]["error"]) == (True, "fp32", 0)
    assert case["bandwidths"][OURS] == pytest.approx(2 * 4 * 2**20 / case["entries"][OURS]["timing"]["median"])
    assert case["ratios"]["copy"] == pytest.approx(case["bandwidths"][OURS] / case["bandwidths"]["copy"])
    assert f"{case['ratios']['copy']:.0%}" in report(results)


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["tensorflow", "pytorch"])
def test_our_first_losses_are_those_of_a_peer(peer):
    pytest.importorskip(PEERS[peer].library)
    *_, results = run_suite(Settings(["train:all"], [8], peers=[peer], seconds=1e-9), "cpu")
    assert [list(case.ratios) for case in results.cases] == [[peer]] * 2

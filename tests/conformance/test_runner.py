import os
import time
from dataclasses import replace

import numpy as np
import pytest
from onnx.backend.test.case.test_case import TestCase as Case
from onnx.helper import make_node, make_opsetid

from tests.conformance.cases import FAILED, FALLBACK, ON_DEVICE, Result, run_case
from tests.conformance.verdict import RANDOM, read_exceptions, summary, surprises
from tests.conformance.workers import run_batches
from tests.support import make_model

X = np.array([1, -2], np.float32)


def case_of(node, expected):
    model = make_model([node], {"x": X})
    model.opset_import.append(make_opsetid("ai.onnx.ml", 3))
    return Case("case", "case", None, None, model, [([X], [expected])], "node", 1e-3, 1e-7)


def test_a_case_is_referenced_by_its_own_tolerances():
    case = case_of(make_node("Neg", ["x"], ["y"]), -X * 1.01)
    assert [run_case(c).outcome for c in (case, replace(case, rtol=0.1))] == [FAILED, ON_DEVICE]


def test_a_right_answer_from_the_cpu_counts_as_a_fallback():
    case = case_of(make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml"), np.array([1, 0], np.float32))
    assert run_case(case).outcome == FALLBACK


def test_a_sequence_that_is_too_short_fails():
    assert run_case(case_of(make_node("SequenceConstruct", ["x"], ["y"]), [X, X])).outcome == FAILED


def misbehave(how):
    if how == "crash":
        os._exit(7)
    time.sleep(600 if how == "hang" else 0)
    return Result(ON_DEVICE)


def test_a_crash_or_a_hang_fails_that_case_alone():
    results = dict(run_batches(misbehave, [["crash", "first"], ["second", "hang"]], workers=2, timeout=2))
    assert results == {
        "crash": (FAILED, "the process died with status 7"),
        "first": (ON_DEVICE, ""),
        "second": (ON_DEVICE, ""),
        "hang": (FAILED, "no answer in 2 s"),
    }


def test_unlisted_results_and_stale_entries_are_surprises():
    results = {"a": Result(FAILED), "b": Result(FALLBACK), "c": Result(ON_DEVICE), "d": Result(FAILED)}
    results |= {"known": Result(FAILED), "fine": Result(ON_DEVICE)}
    listed = {"c": FAILED, "d": FALLBACK, "known": FAILED, "gone": FAILED, "filtered": FAILED}
    assert [line.split()[0] for line in surprises(results, listed, {*results, "filtered"})] == ["gone", *"abcd"]
    assert summary(results)[-1] == "3 passed, 3 failed"
    assert "2 of 6" in summary(results)[-2]


def test_a_random_case_may_match_or_differ_but_must_run():
    differing = run_case(case_of(make_node("Neg", ["x"], ["y"]), X))
    results = {"lucky": Result(ON_DEVICE), "unlucky": differing, "crashed": Result(FAILED, "the process died")}
    assert [line.split()[0] for line in surprises(results, dict.fromkeys(results, RANDOM), results)] == ["crashed"]


def test_every_exception_needs_a_reason(tmp_path):
    read_exceptions()
    (path := tmp_path / "list.toml").write_text('[[failed]]\ncases = ["a"]')
    with pytest.raises(ValueError, match="reason"):
        read_exceptions(path)

"""Only right answers are timed, and one contestant's trouble is its own."""

import math

import numpy as np
import pytest

from onnxcl.bench.agreement import relative_error
from onnxcl.bench.contest import contest
from onnxcl.bench.contestant import Conditions, Contestant, Unavailable
from onnxcl.bench.peers.registry import Peer

RIGHT = np.array([1.0, -4.0])


class Fake:
    def __init__(self, name, answer=RIGHT, lasts=math.inf):
        self.name, self.answer, self.lasts, self.calls = name, answer, lasts, 0

    def call(self):
        self.calls += 1
        if self.calls > self.lasts:
            raise RuntimeError("worn out")
        return [self.answer]

    def __call__(self):
        return [Contestant(self.name, "abacus", "by hand", self.call, self.call)]


def run(**entrants):
    return contest({"good": Fake("good"), **entrants}, [RIGHT], tolerance=1e-4, seconds=1e-9)


def raising(error):
    def enter():
        raise error

    return enter


def test_a_wrong_answer_is_reported_and_not_timed():
    wrong = Fake("wrong", np.array([1.4, -4.0]))
    entries = run(wrong=wrong)
    assert (entries["wrong"].status, entries["wrong"].timing) == ("mismatch", None)
    assert entries["wrong"].error == pytest.approx(0.1)
    assert wrong.calls == 2
    assert entries["good"].timing


def test_a_failure_at_any_stage_leaves_the_others_their_times():
    entries = run(
        entering=raising(RuntimeError("worn out")), warming=Fake("warming", lasts=0), late=Fake("late", lasts=3)
    )
    assert entries.pop("good").timing
    assert [(e.status, e.reason, e.timing) for e in entries.values()] == [
        ("failed", "RuntimeError: worn out", None)
    ] * 3


def test_a_peer_that_cannot_take_part_is_missing_rather_than_failed():
    peer = Peer("no_such_library", {})
    entries = run(
        shy=raising(Unavailable("it lacks Foo")),
        absent=lambda: peer(None, Conditions(None, "fp32", None)),
        useless=lambda: peer(None, Conditions(None, "bf16", None)),
    )
    assert (entries["shy"].status, entries["shy"].reason) == ("missing", "it lacks Foo")
    assert entries["absent"].status == "missing"
    assert "pip install no_such_library" in entries["absent"].reason
    assert (entries["useless"].status, entries["useless"].reason) == ("missing", "it is not measured in bf16")


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([[1.0, 9.0], [2.5]], [[1.0, 9.0], [2.0]], 0.25),
        ([[np.nan, -np.inf, 1.0]], [[np.nan, -np.inf, 1.0]], 0),
        ([[np.nan, 1.0]], [[1.0, 1.0]], math.inf),
        ([[1.0, 1.0]], [[np.nan, 1.0]], math.inf),
        ([[1.0]], [[1.0, 1.0]], math.inf),
        ([[1.0]], [[1.0], [1.0]], math.inf),
        ([[1_000_001]], [[1_000_000]], math.inf),
        ([[0.5]], [[0.0]], 0.5),
        ([[]], [[]], 0),
    ],
)
def test_the_error_is_that_of_the_worst_output(actual, expected, error):
    assert relative_error(list(map(np.array, actual)), list(map(np.array, expected))) == error

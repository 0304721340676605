"""The timer, on a clock that moves only when the test says so."""

import gc
import itertools

import pytest

from onnxcl.bench.timing import FEWEST_ROUNDS, ROUNDS, Timing, interleave, settle


class Track:
    def __init__(self):
        self.now, self.log = 0.0, []

    def runner(self, name, seconds, cold=0.0):
        def call():
            self.now += seconds + cold * (self.log[-1] != name)
            self.log.append(name)

        return call

    def race(self, seconds, **calls):
        return interleave(calls, seconds, clock=lambda: self.now, pause=lambda: self.log.append("pause"))

    def turns(self):
        return [name for name, _ in itertools.groupby(self.log)]


def test_statistics_ignore_an_outlier():
    timing = Timing.of([[1, 2, 3], [4, 1000]])
    assert (timing.fastest, timing.lower_quartile, timing.median, timing.upper_quartile) == (1, 2, 3, 4)
    assert (timing.calls, timing.round_medians) == (5, (2, 502))
    assert timing.spread == pytest.approx(1 / 3)


def test_contestants_alternate_with_a_pause_before_each_turn():
    track = Track()
    track.race(1000, a=track.runner("a", 1), b=track.runner("b", 2))
    assert track.turns()[0::2] == ["pause"] * 2 * ROUNDS
    assert "".join(track.turns()[1::2]).startswith("abbaabba")


def test_the_cold_call_of_a_turn_is_never_timed():
    track = Track()
    timings = track.race(1, a=track.runner("a", 1, cold=50), b=track.runner("b", 2, cold=50))
    assert (set(timings["a"].round_medians), set(timings["b"].round_medians)) == ({1}, {2})


def test_the_budget_is_shared_equally():
    track = Track()
    track.race(9000, a=track.runner("a", 1), b=track.runner("b", 5))
    assert (track.log.count("a"), track.log.count("b")) == pytest.approx((4500, 900), rel=0.02)


def test_slow_calls_overrun_the_budget_by_the_fewest_rounds():
    track = Track()
    assert track.race(1, a=track.runner("a", 60))["a"].calls == FEWEST_ROUNDS


def test_garbage_is_not_collected_during_a_call():
    seen = set()
    interleave({"a": lambda: seen.add(gc.isenabled())}, 1e-6, pause=lambda: None)
    assert seen == {False}
    assert gc.isenabled()


@pytest.mark.parametrize(("spinning", "least", "most"), [(0, 0, 0.05), (0.1, 0.1, 0.15), (1e9, 0.1, 1)])
def test_a_pause_outlasts_spinning_threads_but_not_for_ever(spinning, least, most):
    naps = []
    settle(cpu_time=lambda: min(sum(naps), spinning), sleep=naps.append)
    assert least < sum(naps) < most

import itertools

import numpy as np
import pytest

from tests.operators.packing import (
    Case,
    Fixed,
    assert_agree_with_both,
    assert_give,
    assert_serve_other_sizes,
    floats,
    normal,
)


@pytest.mark.parametrize(
    "length", [70, pytest.param(1, marks=pytest.mark.slow), pytest.param(1100, marks=pytest.mark.slow)]
)
def test_sums_and_products_run_in_either_direction(length):
    x, cases = 1 + normal(2, length, 3) / 50, []
    for name, exclusive, reverse in itertools.product(["CumSum", "CumProd"], [0, 1], [0, 1]):
        cases.append(Case(name, x, Fixed(np.int32(-2)), exclusive=exclusive, reverse=reverse))
    assert_agree_with_both(cases, 26)


def test_running_sums_keep_integers_exact_and_infinities_in_their_place():
    assert_give(
        (Case("CumSum", np.array([2**60, 1, 1]), np.array(0)), [2**60, 2**60 + 1, 2**60 + 2]),
        (Case("CumSum", floats(1, np.inf, 1), Fixed(0), exclusive=1), [0, 1, np.inf]),
        (Case("CumSum", floats(), Fixed(0), reverse=1), []),
    )


@pytest.mark.slow
def test_a_running_log_sum_keeps_small_prefixes_before_a_great_element():
    x = np.concatenate([floats(-np.inf), normal(40) - 200, floats(100, np.inf, np.inf, np.nan), normal(300)])
    with np.errstate(invalid="ignore"):
        assert_give((Case("LogCumSumExp", x), np.logaddexp.accumulate(x)), opset=29)


def test_one_running_sum_serves_other_lengths():
    assert_serve_other_sizes(lambda n: [Case("CumSum", normal(n, n), Fixed(1), reverse=1)])

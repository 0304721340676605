import numpy as np
import pytest

from tests.operators.packing import (
    Case,
    assert_agree,
    assert_agree_with_both,
    assert_give,
    assert_serve_other_sizes,
    normal,
    run_reference,
)


@pytest.mark.slow
def test_determinants_agree_with_other_runtimes():
    assert_agree_with_both([Case("Det", normal(1, 1)), Case("Det", normal(2, 5, 7, 7))])


def test_pivoting_handles_zeros_signs_and_nan():
    x = np.float32([[[0, 1], [1, 0]], [[0, 1], [0, 2]], [[1, 2], [2, 4]], [[1e-20, 1], [1, 1]], [[1, 0], [np.nan, 1]]])
    assert_give((Case("Det", x), [-1, 0, 0, -1, np.nan]), (Case("Det", normal(2, 0, 0)), [1, 1]))


def test_one_determinant_graph_serves_other_sizes():
    assert_serve_other_sizes(lambda n: [Case("Det", normal(3, n, n))])


@pytest.mark.slow
def test_each_row_meets_the_weights_that_it_picks():
    random, cases = np.random.default_rng(0), []
    for tokens, groups in [(9, 3), (2, 20), (0, 3)]:
        x, picks = normal(tokens, 5), random.integers(0, groups, (tokens, 2))
        cases.append(Case("GroupedMatMul", x, normal(groups, 5, 4), picks))
        cases.append(Case("GroupedMatMul", x, normal(groups, 4, 5), picks, normal(groups, 4), transB=1))
    assert_agree(cases, 29, run_reference)

import numpy as np
import onnx
import pytest

import onnxcl
from tests.operators.packing import (
    Case,
    Fixed,
    assert_agree,
    assert_agree_with_both,
    floats,
    normal,
    run,
    run_reference,
)
from tests.support import assert_close, make_model, open_session, run_onnxruntime


def few_values(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(dtype)


def test_true_elements_are_listed_in_order():
    x = few_values(3, 5, 7)
    cases = [
        Case("NonZero", x),
        Case("NonZero", floats(0, -0.0, np.nan)),
        Case("NonZero", np.zeros((2, 3), bool)),
        Case("NonZero", normal(2, 0)),
        Case("Compress", x, few_values(40) > 0),
        Case("Compress", x, few_values(4) != 1, axis=-2),
        Case("Compress", x, np.zeros(3, bool), axis=0),
    ]
    assert_agree_with_both(cases)


def test_equal_values_are_ranked_by_position():
    x = few_values(2, 37, 3)
    cases = [Case("TopK", x, Fixed([5]), axis=1, largest=largest, outputs=2) for largest in (0, 1)]
    assert_agree_with_both([*cases, Case("TopK", few_values(4, 3, dtype=np.int64), np.array([3]), outputs=2)])


@pytest.mark.slow
def test_k_is_an_attribute_before_opset_10():
    assert_agree([Case("TopK", normal(3, 4), k=2, axis=0, outputs=2)], 9)


def test_taking_more_than_there_is_is_refused():
    with pytest.raises(onnxcl.InputError, match="4 of 3"):
        run(Case("TopK", normal(3), np.array([4]), outputs=2))


@pytest.mark.parametrize(
    ("shape", "axis", "ordered"),
    [
        pytest.param((4, 9), None, 1, marks=pytest.mark.slow),
        pytest.param((4, 9), None, 0, marks=pytest.mark.slow),
        pytest.param((40, 3), 0, 1, marks=pytest.mark.slow),
        pytest.param((2, 50, 1), -2, 0, marks=pytest.mark.slow),
        ((1,), 0, 0),
    ],
)
def test_unique_slices_come_with_their_places_and_counts(shape, axis, ordered):
    assert_agree_with_both([Case("Unique", few_values(*shape), axis=axis, sorted=ordered, outputs=4)])


@pytest.mark.slow
def test_nans_are_one_unique_value():
    assert_agree([Case("Unique", floats(np.nan, 1, np.nan, 0, 1), outputs=4)], oracle=run_reference)


@pytest.mark.slow
def test_a_session_follows_the_number_of_elements_selected():
    nodes = [onnx.helper.make_node("NonZero", ["x"], ["y"]), onnx.helper.make_node("Unique", ["x"], list("abcd"))]
    model = make_model(nodes, {"x": normal(1, 1)}, "yabcd")
    session = open_session(model)
    for x in [few_values(3, 20), few_values(4, 30), 0 * normal(4, 30), few_values(5, 21), normal(5, 21), normal(1, 1)]:
        assert_close(session.run(None, {"x": x}), run_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize("largest", [0, 1])
def test_a_few_picks_rank_extremes_as_a_stable_sort_does(largest):
    x = np.tile(floats(0, -0.0, np.inf, np.nan, 1e-40, -np.nan, -np.inf, -3e38, 2, -1e-40), (2, 4))
    x[1] = np.where(np.isfinite(x[1]) & (np.abs(x[1]) < 1), x[1], 0)
    whole = np.tile([0, 2**32 - 1, 2**31, 2**31 - 1], (1, 10))
    for values in (x, whole.astype(np.uint32), whole.astype(np.int32)):
        ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
        order = np.argsort(-ranks if largest else ranks, stable=True)
        results = run(*(Case("TopK", values, Fixed([k]), largest=largest, outputs=2) for k in (1, 9)))
        assert_close(results, [y[:, :k] for k in (1, 9) for y in (np.take_along_axis(values, order, 1), order)], 0)


def test_k_and_the_length_may_vary():
    feeds = [{"x": few_values(3, n), "k": np.array([k])} for n, k in [(90, 3), (70, 4), (5, 5), (900, 128), (900, 129)]]
    model = make_model([onnx.helper.make_node("TopK", ["x", "k"], ["y", "places"])], feeds[0], ("y", "places"))
    session = open_session(model)
    for feed in feeds:
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), 0)

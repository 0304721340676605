import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from tests.operators.packing import Case, Fixed, floats, normal, pack, run
from tests.support import make_model, open_session, run_onnxcl

COUNT = 40_000
ERROR = 6 / COUNT**0.5  # six standard errors of a mean of values whose deviation is 1


@pytest.fixture(scope="module")
def draws():
    ones = np.ones(COUNT, np.float32)
    cases = {
        "uniform": Case("RandomUniform", shape=[COUNT], low=2.0, high=5.0),
        "double": Case("RandomUniformLike", ones, dtype=TensorProto.DOUBLE),
        "normal": Case("RandomNormal", shape=[COUNT], mean=3.0, scale=2.0),
        "like": Case("RandomNormalLike", ones),
        "second": Case("RandomNormalLike", ones),
        "bernoulli": Case("Bernoulli", np.tile(floats(0, 0.3, 1), (COUNT, 1))),
        "classes": Case("Multinomial", floats(-np.inf, 100, 100 + np.log(3), -np.inf)[None], sample_size=COUNT),
        "dropout": Case("Dropout", ones, np.array(0.75, np.float32), Fixed(True), outputs=2),
    }
    model, feed = pack(cases.values(), 21)
    session = open_session(model)
    return [dict(zip([*cases, "mask"], session.run(None, feed), strict=True)) for _ in range(2)]


@pytest.mark.parametrize(("name", "low", "high"), [("uniform", 2, 5), ("double", 0, 1)])
def test_uniform_values_fill_their_range_evenly(draws, name, low, high):
    np.testing.assert_allclose(np.sort((draws[0][name] - low) / (high - low)), np.linspace(0, 1, COUNT), atol=ERROR)


def test_normal_values_have_the_right_moments(draws):
    z = (draws[0]["normal"] - 3) / 2
    np.testing.assert_allclose([z.mean(), (z**2).mean() / 2, (z**4).mean() / 10], [0, 0.5, 0.3], atol=ERROR)


def test_outcomes_come_as_often_as_their_chances(draws):
    np.testing.assert_allclose(draws[0]["bernoulli"].mean(0), [0, 0.3, 1], rtol=2 * ERROR)
    frequencies = np.bincount(draws[0]["classes"][0], minlength=4) / COUNT
    np.testing.assert_allclose(frequencies, [0, 0.25, 0.75, 0], rtol=2 * ERROR)


def test_dropout_scales_what_its_mask_keeps(draws):
    np.testing.assert_array_equal(draws[0]["dropout"], 4 * draws[0]["mask"])
    assert draws[0]["mask"].mean() == pytest.approx(0.25, abs=ERROR)


def test_nodes_and_calls_draw_independently(draws):
    series = [draws[0]["like"], draws[0]["second"], draws[1]["like"], np.roll(draws[0]["like"], 1)]
    np.testing.assert_allclose(np.corrcoef(series), np.eye(4), atol=ERROR)


@pytest.mark.slow
def test_a_seed_repeats_a_sessions_calls():
    model, feed = pack([Case("RandomNormalLike", normal(50), seed=7.0)], 21)
    first, second = (
        [session.run(None, feed)[0].tolist() for _ in range(2)] for session in map(open_session, [model] * 2)
    )
    assert first == second
    assert first[0] != first[1]


def test_a_draw_keeps_its_values_in_a_later_stage():
    nodes = [
        make_node("RandomUniform", [], ["drawn"], shape=[8]),
        make_node("Less", ["drawn", "x"], ["small"]),
        make_node("Compress", ["drawn", "small"], ["y"]),
    ]
    feed = {"x": floats(2)}
    drawn, y = run_onnxcl(make_model(nodes, feed, ["drawn", "y"]), feed)
    np.testing.assert_array_equal(y, drawn)


def test_nothing_is_drawn_for_an_empty_tensor():
    assert run(Case("RandomNormalLike", normal(2, 0)))[0].shape == (2, 0)


def test_a_seed_gives_fresh_values_in_each_plan_and_the_same_ones_in_each_session():
    feeds = [{"x": np.zeros(length, np.float32)} for length in (8, 9, 8, 9)]
    model = make_model([make_node("RandomUniformLike", ["x"], ["y"], seed=3.0)], feeds[0])
    sessions = open_session(model), open_session(model)
    first, second = (np.concatenate([session.run(None, feed)[0] for feed in feeds]) for session in sessions)
    assert len(set(first)) == first.size
    np.testing.assert_array_equal(first, second)

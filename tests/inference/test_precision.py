import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.codegen.tile_rules import rank_tiles
from onnxcl.engine.engine import Engine
from onnxcl.engine.tuning import load_tiles
from onnxcl.graph.tiles import Problem
from onnxcl.importer.model import Model
from onnxcl.plan.target import Options
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.tools import tune as tuning
from onnxcl.tools.tune import tune
from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime

RANDOM = np.random.default_rng(0)
FEED = {"x": RANDOM.standard_normal((5, 12), np.float32)}
EMULATED = {"device": "pocl", "backend": "gpu", "units": frozenset({"emulated"})}


def layers(scale=1):
    weights = {
        "w": RANDOM.standard_normal((12, 20), np.float32) * scale,
        "v": RANDOM.standard_normal((20, 9), np.float32),
    }
    nodes = [
        make_node("MatMul", ["x", "w"], ["p"]),
        make_node("Relu", ["p"], ["h"]),
        make_node("MatMul", ["h", "v"], ["y"]),
    ]
    return make_model(nodes, FEED, ["y", "h"], weights)


@pytest.mark.parametrize(
    ("precision", "options"),
    [("fp16", {}), ("fp16", {"backend": "gpu"}), ("fp16", EMULATED), ("tf32", EMULATED)],
    ids=str,
)
def test_a_lower_precision_rounds_but_keeps_the_models_types(precision, options):
    model = layers()
    results, expected = run_onnxcl(model, FEED, precision=precision, **options), run_onnxruntime(model, FEED)
    assert_close(results, expected, 2e-3)
    assert np.abs(results[0] - expected[0]).max() > 1e-5 * np.abs(expected[0]).max()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "gpu"},
        pytest.param({"backend": "gpu", "units": frozenset({"emulated wmma"})}, marks=pytest.mark.slow),
        pytest.param(EMULATED, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_bf16_rounds_more_and_has_the_range_of_a_float32(options):
    model = layers(np.float32(1e9))
    results, expected = run_onnxcl(model, FEED, precision="bf16", **options), run_onnxruntime(model, FEED)
    assert_close(results, expected, 2**-7)
    assert np.abs(results[0] - expected[0]).max() > 1e-5 * np.abs(expected[0]).max()


def test_tf32_means_fp32_without_tensor_cores():
    model = layers()
    assert_close(run_onnxcl(model, FEED, "cpu", "tf32"), run_onnxruntime(model, FEED))


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_weights_outside_the_range_of_halves_stay_float32(scale):
    model = layers(np.float32(scale))
    assert_close(run_onnxcl(model, FEED, "cpu", "fp16"), run_onnxruntime(model, FEED), 2e-3)


def test_tuning_stores_tiles_that_later_sessions_use_and_survives_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    model, device = layers(), choose_device("cpu")
    result = tune(Model(model), FEED, Engine(device, Options()), budget=2)
    assert result.rejected == 0
    assert {(problem.rows, problem.columns, problem.run) for problem in load_tiles(device)} == {(5, 20, 12), (5, 9, 20)}
    assert_close(open_session(model, device).run(None, FEED), run_onnxruntime(model, FEED))
    result.path.write_bytes(result.path.read_bytes()[:-9])
    assert load_tiles(device) == {}


def test_a_large_table_of_whole_numbers_stays_exact():
    feed, table = {"i": np.array([2049, 65001])}, {"table": np.arange(65536, dtype=np.float32) % 65500}
    model = make_model([make_node("Gather", ["table", "i"], ["y"])], feed, constants=table)
    assert run_onnxcl(model, feed, precision="fp16")[0].tolist() == [2049, 65001]


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_what_shares_a_tensor_with_a_product_is_not_rounded(precision):
    feed = {"x": np.hstack([RANDOM.random((5, 12)), np.tile([2049, 10049, 98049, 3], (5, 1))]).astype(np.float32)}
    nodes = [
        make_node("Relu", ["x"], ["t"]),
        make_node("Split", ["t", "sizes"], ["features", "numbers"], axis=1),
        make_node("MatMul", ["features", "w"], ["y"]),
        make_node("Neg", ["numbers"], ["negated"]),
        make_node("Abs", ["y"], ["h"]),
        make_node("MatMul", ["h", "v"], ["z"]),
    ]
    constants = {"sizes": [12, 4], "w": np.eye(12, dtype=np.float32) * 2049, "v": np.ones((12, 8), np.float32)}
    model = make_model(nodes, feed, ["negated", "y", "h", "z"], constants)
    negated, y, h, _ = run_onnxcl(model, feed, precision=precision, **EMULATED)
    assert negated.tolist() == [[-2049, -10049, -98049, -3]] * 5
    np.testing.assert_array_equal(h, np.abs(y))


def test_a_weight_on_the_left_that_no_half_can_hold_stays_float32():
    feed, weights = {"x": RANDOM.random((12, 8), np.float32) / 50}, np.eye(12, dtype=np.float32) * 1e5
    model = make_model([make_node("MatMul", ["w", "x"], ["y"])], feed, constants={"w": weights})
    assert_close(run_onnxcl(model, feed, precision="fp16", **EMULATED), [feed["x"] * np.float32(1e5)])


def test_a_short_tuning_keeps_what_a_longer_one_found(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    device, problem = choose_device("cpu"), Problem(1, 5, 20, 1, 12)
    engine = Engine(device, Options())
    usual, found, *_ = rank_tiles(problem, engine.target)

    def try_tiles(model, feed, engine, tiles):
        tile = tiles.get(problem, usual)
        return tuning.Trial({}, {problem: (tile, 1.0 if tile == found else 2.0)})

    monkeypatch.setattr(tuning, "try_tiles", try_tiles)
    for budget in (60, 1e-9):
        tune(Model(layers()), FEED, engine, budget)
        assert load_tiles(device) == {problem: found}

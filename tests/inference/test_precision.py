import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.inference.tune import tune
from onnxcl.operators.model import Model
from onnxcl.plan.target import Options
from onnxcl.runtime.device import choose_device, link
from onnxcl.runtime.tuning import load_tiles
from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime

RANDOM = np.random.default_rng(0)
FEED = {"x": RANDOM.standard_normal((5, 12), np.float32)}
TWIN = {"device": "pocl", "skeleton": "gpu", "units": frozenset({"twin"})}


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
    ("precision", "options"), [("fp16", {}), ("fp16", {"skeleton": "gpu"}), ("fp16", TWIN), ("tf32", TWIN)], ids=str
)
def test_a_lower_precision_rounds_but_keeps_the_models_types(precision, options):
    model = layers()
    results, expected = run_onnxcl(model, FEED, precision=precision, **options), run_onnxruntime(model, FEED)
    assert_close(results, expected, 2e-3)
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
    result = tune(Model(model), FEED, link(device), link(device).target(Options()), budget=2)
    assert result.rejected == 0
    assert {(problem.rows, problem.columns, problem.run) for problem in load_tiles(device)} == {(5, 20, 12), (5, 9, 20)}
    assert_close(open_session(model, device).run(None, FEED), run_onnxruntime(model, FEED))
    result.path.write_bytes(result.path.read_bytes()[:-9])
    assert load_tiles(device) == {}


def test_a_large_table_of_whole_numbers_stays_exact():
    feed, table = {"i": np.array([2049, 65001])}, {"table": np.arange(65536, dtype=np.float32) % 65500}
    model = make_model([make_node("Gather", ["table", "i"], ["y"])], feed, constants=table)
    assert run_onnxcl(model, feed, precision="fp16")[0].tolist() == [2049, 65001]

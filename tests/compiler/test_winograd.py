import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx.helper import make_node

from onnxcl.compiler import compile_graph, winograd
from onnxcl.plan.target import Options
from tests.gradients.test_operators import check, given, one
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxruntime
from tests.targets.devices import described_target

TRAINING = "ai.onnx.preview.training"
BACKENDS = [{}, {"device": "pocl", "backend": "gpu"}]


def layer(batch, height, width, channels=64, features=48):
    rng = np.random.default_rng(0)
    weights = {
        "w": rng.standard_normal((features, channels, 3, 3), np.float32),
        "b": rng.standard_normal(features, np.float32),
    }
    feed = {"x": rng.standard_normal((batch, channels, height, width), np.float32)}
    nodes = [make_node("Conv", ["x", "w", "b"], ["c"], pads=[1, 0, 1, 2]), make_node("Relu", ["c"], ["y"])]
    return make_model(nodes, feed, constants=weights), feed


def mixes(session, feed):
    return any(kernel.kernel.startswith("mixing") for kernel in session.profile(feed).kernels)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("options", BACKENDS, ids=["cpu", "gpu"])
def test_tiles_may_overhang_an_image_whose_size_changes(monkeypatch, size, options):
    monkeypatch.setattr(winograd, "choose_size", lambda *_: size)
    session = open_session(layer(1, 1, 1)[0], **options)
    for shape in ((2, 9, 14), (3, 10, 11), (2, 13, 12), (2, 11, 13)):
        model, feed = layer(*shape)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert mixes(session, feed)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("options", BACKENDS, ids=["cpu", "gpu"])
def test_both_gradients_take_the_same_way(monkeypatch, size, options):
    monkeypatch.setattr(winograd, "choose_size", lambda *_: size)
    check(*one("Conv", given((3, 16, 7, 10), (32, 16, 3, 3)), pads=[1] * 4), **options)


@pytest.mark.parametrize(("side", "allowed", "expected"), [(56, True, True), (2, True, False), (56, False, False)])
def test_it_is_chosen_where_it_saves_time_and_can_be_switched_off(side, allowed, expected):
    target = described_target("avx2", Options(winograd=allowed), registers=16)
    plan = compile_graph(lower_whole(*layer(1, side, side)), target)
    assert any(name.startswith("mixing") for name in plan.kernels) == expected


def test_an_integer_convolution_stays_exact():
    rng = np.random.default_rng(0)
    feed = {"x": rng.integers(0, 256, (1, 64, 28, 28), np.uint8)}
    weights = {"w": rng.integers(0, 16, (64, 64, 3, 3), np.uint8)}
    model = make_model([make_node("ConvInteger", ["x", "w"], ["y"])], feed, constants=weights)
    assert_close(open_session(model).run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("options", BACKENDS, ids=["cpu", "gpu"])
def test_an_outlier_reaches_only_the_results_whose_window_holds_it(monkeypatch, size, options):
    monkeypatch.setattr(winograd, "choose_size", lambda *_: size)
    model, feed = layer(2, 13, 14)
    session, is_clean = open_session(model, **options), np.ones((2, 48, 13, 14), bool)
    is_clean[0, :, 4:7, 3:6] = is_clean[1, :, 5:, 5:] = False
    for value in (-9999, 1e20, np.finfo(np.float32).min, np.inf, np.nan):
        feed["x"][0, 3, 5, 5] = feed["x"][1, :, 6:, 7:] = value
        (ours,), (theirs,) = session.run(None, feed), run_onnxruntime(model, feed)
        assert_close([ours[is_clean]], [theirs[is_clean]], 1e-4)
        if not np.isnan(value):  # onnxruntime's Relu may drop a NaN
            assert_close([ours[0]], [theirs[0]], 1e-4)


@pytest.mark.parametrize("options", BACKENDS, ids=["cpu", "gpu"])
def test_an_outlier_that_the_loss_leaves_out_does_not_reach_the_gradient(monkeypatch, options):
    monkeypatch.setattr(winograd, "choose_size", lambda *_: 4)
    rng = np.random.default_rng(0)
    x, mask = rng.standard_normal((2, 2, 16, 10, 10), np.float32)
    x[0, :, 5, 5], mask[0, :, 4:7, 4:7] = 1e20, 0
    feed = {"x": x, "w": rng.standard_normal((16, 16, 3, 3), np.float32), "mask": mask}
    nodes = [
        make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        make_node("Mul", ["c", "mask"], ["m"]),
        make_node("ReduceSum", ["m"], ["loss"], keepdims=0),
        make_node("Gradient", ["w", "x", "mask"], ["y"], domain=TRAINING, xs=["w"], zs=["x", "mask"], y="loss"),
    ]
    model = make_model(nodes, feed)
    model.opset_import.add(domain=TRAINING, version=1)
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    assert_close(open_session(model, **options).run(None, feed), [np.einsum("nchwij,nfhw->fcij", windows, mask)], 1e-4)

"""Layers that reach a quicker form by a detour give the results of the plain one."""

from unittest import mock

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.compiler import winograd
from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def convolution(x, w, **attributes):
    return make_model([make_node("Conv", ["x", "w"], ["y"], **attributes)], {"x": x}, constants={"w": w}), {"x": x}


def kernels(session, feed):
    return {launch.kernel.rpartition("_")[0] for launch in session.explain(feed).launches}


@pytest.mark.parametrize(("backend", "size"), [("cpu", 4), ("gpu", 2)])
def test_a_dilated_convolution_is_mixed_as_its_interleaved_images(backend, size):
    model, feed = convolution(normal(2, 16, 11, 13), normal(16, 16, 3, 3), dilations=[2, 3], pads=[2, 1, 0, 3])
    with mock.patch.object(winograd, "choose_size", return_value=size):
        session = open_session(model, backend=backend)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert "mixing" in kernels(session, feed)


def test_taps_that_only_meet_padding_count_only_where_a_weight_is_infinite():
    x, w = normal(1, 64, 6, 6), normal(8, 64, 3, 3)
    model, feed = convolution(x, w, dilations=[5, 5], pads=[5] * 4)
    assert_close(run_onnxcl(model, feed, backend="cpu"), run_onnxruntime(model, feed))
    w[0, 0, 0, 0] = np.inf
    (y,) = run_onnxcl(*convolution(x, w, dilations=[5, 5], pads=[5] * 4), backend="cpu")
    assert np.isnan(y[0, 0, :5]).all() and np.isfinite(y[0, 1:]).all()


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_last_layer_of_three_features_gets_a_tile(backend):
    model, feed = convolution(normal(1, 8, 9, 9), normal(3, 8, 3, 3), pads=[1] * 4)
    session = open_session(model, backend=backend)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert "contraction" in kernels(session, feed)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_group_norm_as_pytorch_writes_it(backend):
    nodes = [
        make_node("Conv", ["x", "w"], ["image"]),
        make_node("Reshape", ["image", "groups"], ["flat"]),
        make_node("InstanceNormalization", ["flat", "scale", "bias"], ["normed"]),
        make_node("Shape", ["image"], ["shape"]),
        make_node("Reshape", ["normed", "shape"], ["y"]),
    ]
    weights = {"w": normal(12, 4, 1, 1), "groups": np.array([0, 4, -1]), "scale": normal(4), "bias": normal(4) + 1}
    feed = {"x": normal(2, 4, 9, 10) + 3}
    model = make_model(nodes, feed, constants=weights)
    assert_close(run_onnxcl(model, feed, backend=backend), run_onnxruntime(model, feed))


def test_tensor_cores_convolve_an_image_whose_pixels_are_repeated():
    nodes = [
        make_node("Conv", ["x", "first"], ["small"]),
        make_node("Resize", ["small", "", "scales"], ["large"], mode="nearest", nearest_mode="floor",
                  coordinate_transformation_mode="asymmetric"),
        make_node("Conv", ["large", "w"], ["y"], pads=[1] * 4),
    ]  # fmt: skip
    weights = {"first": normal(8, 8, 1, 1), "w": normal(8, 8, 3, 3), "scales": np.array([1, 1, 2, 2], np.float32)}
    feed = {"x": normal(1, 8, 3, 4)}
    model = make_model(nodes, feed, constants=weights)
    ours = run_onnxcl(model, feed, "pocl", "tf32", backend="gpu", units=frozenset({"emulated"}))
    assert_close(ours, run_onnxruntime(model, feed), 2e-3)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_an_argmax_finds_the_maximum_of_a_float16_output(backend):
    nodes = [make_node("MatMul", ["x", "w"], ["logits"]), make_node("ArgMax", ["logits"], ["best"], axis=1)]
    feed, w = {"x": normal(1, 32).astype(np.float16)}, normal(32, 40_000).astype(np.float16)
    logits, best = run_onnxcl(make_model(nodes, feed, ["logits", "best"], {"w": w}), feed, backend=backend)
    assert best.item() == (feed["x"].astype(float) @ w.astype(float)).argmax() == logits.argmax()


@pytest.mark.parametrize("threads", [None, 1])
def test_a_long_plan_on_a_cpu_is_one_launch_that_reuses_its_memory(threads):
    nodes = [make_node("Relu", ["x"], ["h0"])]
    for n in range(14):
        nodes += [make_node("MatMul", [f"h{n}", f"w{n}"], [f"p{n}"]), make_node("Tanh", [f"p{n}"], [f"h{n + 1}"])]
    feed = {"x": normal(200, 64)}
    model = make_model(nodes, feed, ["h14"], {f"w{n}": np.roll(normal(64, 64), n, 0) / 8 for n in range(14)})
    session = onnxcl.InferenceSession(model, device="cpu", threads=threads, fallback="error")
    for _ in range(3):
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats().launches == 1
    assert session.stats().arena_bytes <= 2 * feed["x"].nbytes

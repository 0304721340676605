"""Run by test_oclgrind.py inside the simulator: small models that between them reach every template and hook."""

import sys
from unittest import mock

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.compiler import winograd
from onnxcl.plan.target import Options
from tests.codegen.test_tiles import check_tiles
from tests.gradients.test_operators import check, given, one
from tests.random_graphs import RandomGraph
from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime

DEVICE = "oclgrind"


def tiles(everything):
    chosen = slice(None, None, 1 if everything else 10)
    check_tiles(DEVICE, Options(skeleton="gpu"), chosen, channels=9, features=18)
    check_tiles(DEVICE, Options(skeleton="cpu"), slice(1), channels=9, features=18)
    check_tiles(DEVICE, Options("tf32", skeleton="gpu", units=frozenset({"twin"})), slice(1), channels=9, features=18)


def teams(everything):
    for shape, axis in (((3, 203), 1), ((2, 70, 8), 1), ((67, 3), 0)):
        feed = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        model = make_model([make_node("Softmax", ["x"], ["y"], axis=axis)], feed)
        assert_close(run_onnxcl(model, feed, DEVICE), run_onnxruntime(model, feed))


def gradients(everything):
    """Unpacked and transposed sides, split sums, and Winograd's squares."""
    for skeleton in ("gpu", "cpu")[: 1 + everything]:
        check(*one("MatMul", given((130, 12), (12, 20))), device=DEVICE, skeleton=skeleton)
        for size in (None, 4):
            with mock.patch.object(winograd, "choose_size", return_value=size):
                check(*one("Conv", given((2, 4, 5, 3), (4, 4, 3, 3)), pads=[1] * 4), device=DEVICE, skeleton=skeleton)


def scatters(everything):
    feed = {"x": np.zeros((300, 4), np.float32), "i": np.arange(600).reshape(-1, 1) % 290, "u": np.ones((600, 4), "f")}
    feed["u"] *= np.arange(600)[:, None]
    model = make_model([make_node("ScatterND", ["x", "i", "u"], ["y"])], feed)
    assert_close(run_onnxcl(model, feed, DEVICE), run_onnxruntime(model, feed))


def bad_indices(everything):
    feed = {"x": np.ones((5, 8), np.float32), "i": np.array([2, 5, -6, 2**40])}
    with pytest.raises(onnxcl.InputError, match="out of range"):
        run_onnxcl(make_model([make_node("Gather", ["x", "i"], ["y"])], feed), feed, DEVICE)


def graphs(everything):
    small = (graph for seed in range(999) if (graph := RandomGraph(seed, 6)).values["x"].size < 400)
    for number, graph in zip(range(40 if everything else 4), small, strict=False):
        session = open_session(graph.model, DEVICE, skeleton=("gpu", "gpu", "cpu")[number % 3])
        for feed in (graph.feed(2), graph.feed(3)):
            assert_close(session.run(None, feed), run_onnxruntime(graph.model, feed), 1e-4)


if __name__ == "__main__":
    globals()[sys.argv[1]](everything=sys.argv[2] == "all")
    print("finished")

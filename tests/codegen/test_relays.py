"""Short kernels that share a launch. A CPU runs their twin, whose work-groups are threads."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from tests.support import assert_close, make_model, open_session, run_onnxruntime

RANDOM = np.random.default_rng(0)


def layers():
    """Equal layers, which share their code; two branches, which run side by side; and a gather, which can fail."""
    weights = {f"w{n}": RANDOM.standard_normal((64, 64), np.float32) / 8 for n in range(3)}
    nodes = [make_node("Gather", ["table", "i"], ["x0"])]
    for n in range(3):
        nodes += [make_node("MatMul", [f"x{n}", f"w{n}"], [f"p{n}"]), make_node("Softmax", [f"p{n}"], [f"x{n + 1}"])]
    nodes += [make_node("ReduceMax", ["x3", "first"], ["a"]), make_node("ReduceSum", ["x3", "last"], ["b"])]
    nodes += [make_node("Mul", ["a", "b"], ["y"])]
    constants = weights | {"table": RANDOM.standard_normal((9, 64), np.float32) * 4, "first": [0], "last": [1]}
    return make_model(nodes, {"i": np.arange(3)}, constants=constants)


def softmaxes():
    """One kernel that reads first the caller's array, and then what the same launch has written."""
    nodes, constants = [], {"w": RANDOM.standard_normal((96, 96), np.float32) * 9}
    for n in range(3):
        nodes += [make_node("LogSoftmax", [f"x{n}"], [f"s{n}"]), make_node("MatMul", [f"s{n}", "w"], [f"x{n + 1}"])]
    return make_model(nodes, {"x0": np.ones((1, 1), np.float32)}, ["x3"], constants)


def open_relayed(model, precision="fp32"):
    if onnxcl.InferenceSession(model).device.kind == "gpu":
        return open_session(model, precision=precision)
    units = frozenset({"emulated"} if precision != "fp32" else ())
    return open_session(model, "pocl", precision, backend="gpu", units=units, relays=True)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 2e-3)])
def test_a_relay_gives_the_same_results_call_after_call_as_sizes_change(precision, tolerance):
    session = open_relayed(model := layers(), precision)
    for rows in (70, 70, 90, 130, 90):
        feed = {"i": RANDOM.integers(0, 9, rows)}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), tolerance)
        assert session.stats().launches <= 3
    with pytest.raises(onnxcl.InputError, match="out of range"):
        session.run(None, {"i": np.full(90, 9)})
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), tolerance)


def test_steps_that_wait_for_nothing_run_side_by_side():
    feed = {"a": RANDOM.standard_normal((32, 128), np.float32), "b": RANDOM.standard_normal((48, 64), np.float32)}
    nodes = [make_node("Softmax", ["a"], ["y"], axis=0), make_node("MatMul", ["b", "w"], ["z"])]
    model = make_model(nodes, feed, ["y", "z"], {"w": RANDOM.standard_normal((64, 128), np.float32)})
    session = open_relayed(model)
    for _ in range(3):
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats().launches == 1


def test_a_step_never_reads_what_an_earlier_call_left():
    session = open_relayed(model := softmaxes())
    for _ in range(20):
        feed = {"x0": RANDOM.standard_normal((64, 96), np.float32)}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats().launches == 1

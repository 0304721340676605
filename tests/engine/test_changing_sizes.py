"""Models that are right on their first call, and must stay so once a size has become a symbol."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import onnxcl
from tests.support import assert_close, make_model, open_session, run_onnxruntime

SHAPE = make_node("Shape", ["x"], ["shape"])
FLOAT_SHAPE = [SHAPE, make_node("Cast", ["shape"], ["sizes"], to=TensorProto.FLOAT)]
SLICE = [make_node("Slice", ["x", "zero", "end", "zero", "step"], ["y"])]
CASES = {
    "a huge step": (SLICE, {"zero": [0], "end": [2**62], "step": [2**22]}),
    "the largest step": (SLICE, {"zero": [0], "end": [2**62], "step": [2**31 - 1]}),
    "a shape padded with a fraction": (
        [*FLOAT_SHAPE, make_node("Pad", ["sizes", "pads", "fill"], ["y"])],
        {"pads": [1, 1], "fill": np.float32(0.5)},
    ),
    "a shape beside a huge float": (
        [*FLOAT_SHAPE, make_node("Concat", ["sizes", "huge"], ["y"], axis=0)],
        {"huge": np.float32([1e30])},
    ),
    "a shape beside the least integer": (
        [SHAPE, make_node("Concat", ["shape", "least"], ["y"], axis=0)],
        {"least": [-(2**63)]},
    ),
    "a shape that wraps": (
        [
            SHAPE,
            make_node("Cast", ["shape"], ["sizes"], to=TensorProto.INT32),
            make_node("Mul", ["sizes", "large"], ["wrapped"]),
            make_node("Div", ["wrapped", "three"], ["y"]),
        ],
        {"large": np.int32(2**30 + 7), "three": np.int32(3)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_extreme_constants_keep_their_meaning_beside_a_symbol(case):
    nodes, constants = CASES[case]
    feeds = [{"x": np.arange(length, dtype=np.float32) + length} for length in (2, 3, 7)]
    model = make_model(nodes, feeds[0], constants=constants)
    session = open_session(model)
    for feed in feeds:
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), 0)


def test_a_sum_that_grows_long_keeps_its_accuracy():
    session = open_session(make_model([make_node("ReduceMean", ["x"], ["y"], keepdims=0)], {"x": np.ones(1, "f")}))
    for length in (4, 5, 3_000_000):
        assert_close(session.run(None, {"x": np.full(length, 0.1, np.float32)}), [np.asarray(0.1, np.float32)])


def test_a_running_sum_needs_one_plan_for_every_length(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    model = make_model([make_node("CumSum", ["x", "axis"], ["y"])], {"x": np.arange(1)}, constants={"axis": 0})
    session, built = open_session(model, "cpu"), []
    for length in (4, 5, 33, 5000):
        assert_close(session.run(None, {"x": np.arange(length)}), [np.arange(length).cumsum()])
        built.append(session.stats().kernels_built)
    assert built[1] == built[-1]


def test_results_on_the_device_stay_intact_while_their_size_creeps():
    session = open_session(make_model([make_node("Neg", ["x"], ["y"])], {"x": np.arange(1)}))
    results = {length: session.execute({"x": np.arange(length) + length})["y"] for length in range(2, 400, 3)}
    for length in list(results)[::2]:
        del results[length]
        results[length + 1] = session.execute({"x": np.arange(length + 1) + length + 1})["y"]
    for length, y in results.items():
        assert_close([y.numpy()], [-np.arange(length) - length])


@pytest.mark.parametrize("device", ["cpu", "pocl"])
def test_twenty_sizes_may_vary_apart(device):
    feeds = [{f"x{n}": np.full(2 + n * step, n) for n in range(20)} for step in (0, 1, 2)]
    session = open_session(make_model([make_node("Concat", list(feeds[0]), ["y"], axis=0)], feeds[0]), device)
    for feed in feeds:
        assert_close(session.run(None, feed), [np.concatenate(list(feed.values()))])


def test_an_error_names_the_sizes_of_its_call_and_no_symbols():
    def feed(a, b):
        return {"a": np.ones(a, np.float32), "b": np.ones(b, np.float32)}

    session = open_session(make_model([make_node("Add", ["a", "b"], ["y"])], feed(2, 2)))
    for size in (2, 3):
        session.run(None, feed(size, size))
    with pytest.raises(onnxcl.ModelError, match=r"\(11,\).*\(13,\)"):
        session.run(None, feed(11, 13))
    assert session.run(None, feed(4, 4))[0].tolist() == [2] * 4

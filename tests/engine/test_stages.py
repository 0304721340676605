"""What one stage hands to the next."""

import inspect

import numpy as np
from onnx.helper import make_node

import onnxcl
from onnxcl.graph.tensor import constant
from onnxcl.operators.registry import LOWERINGS, Lowering
from onnxcl.runtime.array import Array
from tests.support import assert_close, make_model, open_session, run_onnxruntime


def test_a_lowering_that_asks_twice_gets_each_answer(monkeypatch):
    def both(x):
        return constant([*x.dims(), *(x + 10).dims()])

    monkeypatch.setitem(LOWERINGS, "Abs", [Lowering(both, 7, inspect.signature(both))])
    feed = {"x": np.array([-3])}
    model = make_model([make_node("Neg", ["x"], ["a"]), make_node("Abs", ["a"], ["y"])], feed)
    assert open_session(model).run(None, feed)[0].tolist() == [3, 13]


def test_sizes_reach_a_later_stage_without_the_device(monkeypatch):
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("SequenceConstruct", ["x"], ["list"]),
        make_node("ConcatFromSequence", ["list"], ["stack"], axis=0, new_axis=1),
        make_node("Reshape", ["stack", "shape"], ["y"]),
    ]
    inputs = [np.arange(2 * rows, dtype=np.float32).reshape(rows, 2) for rows in (2, 3, 4)]
    model = make_model(nodes, {"x": inputs[0]})
    assert onnxcl.check(model, {"x": inputs[0]}).ok
    session = open_session(model)
    monkeypatch.setattr(Array, "numpy", None)
    for x in inputs:
        assert_close(session.run(None, {"x": x}), [x])


def test_what_a_waiting_node_has_sorted_is_not_sorted_again():
    feeds = [{"x": np.arange(length) % 7} for length in (1000, 900, 1001)]
    unique = make_model([make_node("Unique", ["x"], ["y"])], feeds[0])
    top = make_model([make_node("TopK", ["x", "k"], ["y", "i"])], feeds[0], constants={"k": [900]})
    # On a GPU only a sort has merges, which lets us count the sorts.
    session, sorting = (open_session(model, "pocl", backend="gpu") for model in (unique, top))
    for feed in feeds:
        assert_close(session.run(None, feed), [np.arange(7)])
        sorting.run(None, feed)
        merges = [sum(x.kernel.startswith("merge") for x in y.explain(feed).launches) for y in (session, sorting)]
        assert merges[0] == merges[1] > 0


def test_a_concatenation_is_not_copied_for_the_next_stage():
    feed = {
        "a": np.ones((300, 64), np.float32),
        "b": np.zeros((300, 64), np.float32),
        "keep": np.arange(600) % 200 == 0,
    }
    nodes = [
        make_node("Concat", ["a", "b"], ["both"], axis=0),
        make_node("NonZero", ["keep"], ["rows"]),
        make_node("Gather", ["both", "rows"], ["y"]),
    ]
    model = make_model(nodes, feed)
    session = open_session(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert sum(kernel.bytes > feed["a"].nbytes for kernel in session.profile(feed).kernels) == 1


def test_sizes_that_follow_from_small_inputs_need_no_stage():
    feed = {"x": np.ones((6, 5), np.float32), "times": np.int32([2, 3])}
    nodes = [make_node("Cast", ["times"], ["wide"], to=7), make_node("Tile", ["x", "wide"], ["y"])]
    model = make_model(nodes, feed)
    session = open_session(model)
    for times in ([2, 3], [3, 2], [4, 5]):
        feed["times"] = np.int32(times)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        assert session.stats().launches == 1


def test_a_constant_that_needed_a_stage_is_not_asked_for_again():
    nodes = [
        make_node("Unique", ["c"], ["u", "", "", "counts"]),
        make_node("ReduceMax", ["counts"], ["most"]),
        make_node("Expand", ["x", "most"], ["y"]),
    ]
    feed = {"x": np.float32([7])}
    assert_close(
        open_session(make_model(nodes, feed, constants={"c": [0, 1, 0, 1]})).run(None, feed), [np.float32([7, 7])]
    )

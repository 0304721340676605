"""Sequences and optionals, whose tensors stay on the device."""

import numpy as np
import pytest
from onnx.helper import make_node, make_optional_type_proto, make_sequence_type_proto, make_tensor_type_proto

import onnxcl
from onnxcl.engine.drivers import DRIVERS
from onnxcl.importer.operator_sets import DRIVEN
from onnxcl.runtime.array import Array
from tests.support import assert_close, make_model, open_session, run_onnxruntime

X = np.arange(30, dtype=np.float32).reshape(2, 5, 3)
SEQUENCE = make_sequence_type_proto(make_tensor_type_proto(1, None))


def with_input(kind, nodes, outputs=("y",), **constants):
    model = make_model(nodes, {}, outputs, constants)
    model.graph.input.add(name="s", type=kind)
    return model


def test_every_driven_operator_has_a_driver():
    assert set(DRIVERS) == DRIVEN


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(("split", "keepdims"), [(None, 0), (None, 1), (2, 1), ("uneven", 1)])
def test_splitting_and_joining_agree_with_onnxruntime(dtype, axis, split, keepdims):
    feed = {"x": X.astype(dtype)}
    sizes = {} if split is None else {"sizes": [1, 0, X.shape[axis] - 1] if split == "uneven" else split}
    nodes = [
        make_node("SplitToSequence", ["x", *sizes], ["parts"], axis=axis, keepdims=keepdims),
        make_node("ConcatFromSequence", ["parts"], ["y"], axis=axis if sizes else -2, new_axis=int(not keepdims)),
    ]
    model = make_model(nodes, feed, ("parts", "y"), sizes)
    (parts, y), (their_parts, their_y) = open_session(model).run(None, feed), run_onnxruntime(model, feed)
    assert_close([*parts, y], [*their_parts, their_y])


@pytest.mark.parametrize("position", [0, 2, -1, -3])
def test_positions_count_from_either_end(position):
    nodes = [
        make_node("SequenceAt", ["s", "p"], ["taken"]),
        make_node("SequenceErase", ["s", "p"], ["fewer"]),
        make_node("SequenceInsert", ["s", "extra", "p"], ["more"]),
        make_node("SequenceLength", ["more"], ["length"]),
    ]
    model = with_input(SEQUENCE, nodes, ("taken", "length", "fewer", "more"), p=position, extra=X[1])
    feed = {"s": [X[0, :1], X[0, :2], X[0, :3]]}
    ours, theirs = open_session(model).run(None, feed), run_onnxruntime(model, feed)
    assert_close([*ours[:2], *ours[2], *ours[3]], [*theirs[:2], *theirs[2], *theirs[3]])


def test_elements_never_visit_the_host(monkeypatch):
    body = make_model([make_node("Neg", ["e"], ["y"])], {"e": X[0]}).graph
    nodes = [
        make_node("SplitToSequence", ["x"], ["parts"], axis=1, keepdims=0),
        make_node("SequenceMap", ["parts"], ["negated"], body=body),
        make_node("Identity", ["negated"], ["list"]),
        make_node("ConcatFromSequence", ["list"], ["y"], axis=1, new_axis=1),
    ]
    session = open_session(make_model(nodes, {"x": X}, ("y", "list")))
    with monkeypatch.context() as patch:
        patch.setattr(Array, "numpy", None)
        results = session.execute({"x": onnxcl.to_device(X)})
    assert_close([results["y"].numpy(), results["list"][4].numpy()], [-X, -X[:, 4]])


def test_a_bad_index_is_still_reported_after_copies():
    nodes = [
        make_node("Gather", ["x", "i"], ["rows"]),
        make_node("SplitToSequence", ["rows"], ["parts"]),
        make_node("ConcatFromSequence", ["parts"], ["y"], axis=0),
    ]
    feed = {"x": X, "i": np.array([0, 9])}
    with pytest.raises(onnxcl.InputError, match="Gather node 'rows'"):
        open_session(make_model(nodes, feed)).run(None, feed)


def test_results_are_the_callers_to_keep():
    session, given = open_session(with_input(SEQUENCE, [make_node("Identity", ["s"], ["y"])])), onnxcl.to_device(X)
    assert not np.shares_memory(session.run(None, {"s": [X]})[0][0], X)
    (result,) = session.execute({"s": [given]})["y"]
    given.free()
    assert_close([result.numpy()], [X])


@pytest.mark.parametrize(
    ("node", "given", "message"),
    [
        (make_node("SequenceAt", ["s", "one"], ["y"]), [X], "SequenceAt node 'y': position 1 is out of range"),
        (make_node("SequenceErase", ["s"], ["y"]), [], "position -1 is out of range"),
        (make_node("ConcatFromSequence", ["s"], ["y"], axis=0), [], "empty"),
        (make_node("ConcatFromSequence", ["s"], ["y"], axis=0), [X, X[:, :2]], "cannot be joined"),
        (make_node("ConcatFromSequence", ["s"], ["y"], axis=0, new_axis=1), [X, X[:1]], "cannot be stacked"),
        (make_node("SequenceLength", ["s"], ["y"]), X, "pass a list"),
        (make_node("SequenceLength", ["s"], ["y"]), [X.astype(int)], "wants float32"),
    ],
)
def test_a_sequence_that_does_not_fit_is_an_input_error(node, given, message):
    with pytest.raises(onnxcl.InputError, match=message):
        open_session(with_input(SEQUENCE, [node], one=1)).run(None, {"s": given})


def test_an_optional_input_may_be_left_out():
    kind = make_optional_type_proto(make_tensor_type_proto(1, None))
    has = open_session(with_input(kind, [make_node("OptionalHasElement", ["s"], ["y"])]))
    assert [bool(has.run(None, feed)[0]) for feed in ({}, {"s": None}, {"s": X})] == [False, False, True]
    with pytest.raises(onnxcl.InputError, match="OptionalGetElement node 'y': its input is empty"):
        open_session(with_input(kind, [make_node("OptionalGetElement", ["s"], ["y"])])).run(None, {})


def test_cutting_strings_counts_as_a_fallback():
    feed = {"x": np.array(["a", "b"], object)}
    model = make_model([make_node("SplitToSequence", ["x"], ["y"])], feed)
    with pytest.raises(onnxcl.UnsupportedError, match=r"SplitToSequence node 'y'.*string"):
        open_session(model).run(None, feed)
    session = onnxcl.InferenceSession(model, fallback="allow")
    assert [part.tolist() for part in session.run(None, feed)[0]] == [["a"], ["b"]]
    assert "string" in session.explain(feed).nodes[0].fallback


def test_the_fallback_and_drivers_feed_each_other_within_a_stage():
    nodes = [
        make_node("Binarizer", ["x"], ["bits"], domain="ai.onnx.ml", threshold=9.0),
        make_node("SequenceConstruct", ["bits", "x"], ["both"]),
        make_node("ConcatFromSequence", ["both"], ["joined"], axis=1),
        make_node("Scaler", ["joined"], ["y"], domain="ai.onnx.ml", offset=[1.0], scale=[2.0]),
    ]
    model = make_model(nodes, feed := {"x": X[0]})
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    assert_close(onnxcl.InferenceSession(model, fallback="allow").run(None, feed), run_onnxruntime(model, feed))

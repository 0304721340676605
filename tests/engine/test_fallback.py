import warnings

import numpy as np
import pytest
from onnx.helper import make_node, make_opsetid

import onnxcl
from tests.support import assert_close, make_model, run_onnxruntime

X = np.array([[1, -2, 3], [-4, 5, 6]], np.float32)


def around(*nodes, constants=None):
    """`nodes` turn "a" into "b", between two nodes that run on the device."""
    nodes = [make_node("Relu", ["x"], ["a"]), *nodes, make_node("Neg", ["b"], ["y"])]
    model = make_model(nodes, {"x": X}, constants=constants)
    model.opset_import.extend([make_opsetid("ai.onnx.ml", 3), make_opsetid("example", 1)])
    return model


BINARIZER = around(make_node("Binarizer", ["a"], ["b"], name="cut", domain="ai.onnx.ml", threshold=2.0))


def test_an_operator_without_a_lowering_runs_on_the_cpu_with_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = onnxcl.InferenceSession(BINARIZER)
        results = [session.run(None, {"x": x})[0].tolist() for x in (X, X[:1])]
    assert results == [[[0, 0, -1], [0, -1, -1]], [[0, 0, -1]]]
    assert [(w.category, "Binarizer node 'cut'" in str(w.message)) for w in caught] == [(onnxcl.FallbackWarning, True)]
    assert [node.fallback is not None for node in session.explain({"x": X}).nodes] == [False, True, False]


def test_fallback_error_refuses_it_at_once():
    with pytest.raises(onnxcl.UnsupportedError, match="Binarizer node 'cut'"):
        onnxcl.InferenceSession(BINARIZER, fallback="error")


@pytest.mark.filterwarnings("error")
def test_strings_pass_through_the_host_and_allow_is_silent():
    model = around(make_node("Cast", ["a"], ["text"], to=8), make_node("Cast", ["text"], ["b"], to=1))
    assert_close([onnxcl.InferenceSession(model, fallback="allow").execute({"x": X})["y"].numpy()], [-X.clip(0)])
    with pytest.raises(onnxcl.UnsupportedError, match=r"Cast node 'text'.*string"):
        onnxcl.InferenceSession(model, fallback="error").run(None, {"x": X})


def test_the_device_takes_over_again_where_the_host_decided_a_size():
    model = around(make_node("Unique", ["a"], ["u"]), make_node("Mul", ["u", "two"], ["b"]), constants={"two": X[0, 1]})
    session = onnxcl.InferenceSession(model, fallback="allow")
    for x in (X, -X, X * 0, X + 9):
        assert_close(session.run(None, {"x": x}), run_onnxruntime(model, {"x": x}))


def test_an_operator_that_nothing_can_run_is_named():
    session = onnxcl.InferenceSession(around(make_node("Mystery", ["a"], ["b"], domain="example")), fallback="allow")
    with pytest.raises(onnxcl.UnsupportedError, match="Mystery node 'b' cannot run"):
        session.run(None, {"x": X})


def test_an_invalid_node_is_an_error_and_not_a_fallback():
    session = onnxcl.InferenceSession(around(make_node("Add", ["a", "c"], ["b"]), constants={"c": X.T}))
    with pytest.raises(onnxcl.Error, match=r"Add node 'b'.*\(2, 3\) and \(3, 2\)"):
        session.run(None, {"x": X})

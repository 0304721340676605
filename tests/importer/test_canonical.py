import numpy as np
import pytest
from onnx.helper import make_node, make_tensor

import onnxcl
from tests.support import assert_close, make_model, run_onnxcl, run_onnxruntime

FEED = {"x": np.float32([1, 2])}


def adding(domain=""):
    model = make_model([make_node("Add", ["x", "w"], ["y"])], FEED, constants={"w": np.float32([3, 4])})
    model.graph.node[0].domain = domain
    return model


@pytest.mark.parametrize(("node", "imported"), [("ai.onnx", "ai.onnx"), ("ai.onnx", ""), ("", "ai.onnx")])
def test_the_default_domain_may_be_named(node, imported):
    model = adding(node)
    model.opset_import[0].domain = imported
    assert_close(run_onnxcl(model, FEED), run_onnxruntime(model, FEED))


def test_an_initializer_may_be_given_twice_with_the_same_elements():
    model = adding()
    model.graph.initializer.append(make_tensor("w", 1, [2], [3, 4]))
    assert_close(run_onnxcl(model, FEED), run_onnxruntime(model, FEED))
    assert onnxcl.check(model).ok and len(model.graph.initializer) == 2


def test_an_initializer_with_two_values_is_refused():
    model = adding()
    model.graph.initializer.append(make_tensor("w", 1, [2], [3, 5]))
    with pytest.raises(onnxcl.ModelError, match="'w' is defined twice"):
        run_onnxcl(model, FEED)

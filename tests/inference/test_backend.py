import numpy as np
import onnx.backend.base
import pytest
from onnx.helper import make_node

import onnxcl
from tests.support import make_model

A, B = np.array([5, 7], np.float32), np.array([1, 2], np.float32)
MODEL = make_model([make_node("Sub", ["a", "b"], ["y"])], {"a": A, "b": B})


def test_inputs_and_outputs_go_by_place_or_by_name():
    assert issubclass(onnxcl.backend.Backend, onnx.backend.base.Backend)
    prepared = onnxcl.backend.prepare(MODEL, fallback="error")
    assert prepared.run([A, B])[0].tolist() == prepared.run({"b": B, "a": A})["y"].tolist() == [4, 5]
    assert onnxcl.backend.run_model(MODEL, [A, B], "OPENCL:0")[0].tolist() == [4, 5]
    with pytest.raises(onnxcl.InputError, match="2 inputs"):
        prepared.run(A)


@pytest.mark.parametrize(("opset", "share"), [({"opset_version": 11}, 1 / 4), ({}, 1 / 2)])
def test_a_lone_node_has_the_meaning_of_its_opset(opset, share):
    (y,) = onnxcl.backend.run_node(make_node("Softmax", ["x"], ["y"]), [np.zeros((1, 2, 2), np.float32)], **opset)
    np.testing.assert_allclose(y, share)


def test_other_kinds_of_device_are_refused():
    names = ("CPU", "OPENCL", "CUDA", "OPENCL:no such thing")
    assert [onnxcl.backend.supports_device(name) for name in names] == [True, True, False, False]
    with pytest.raises(onnxcl.DeviceError, match="OPENCL"):
        onnxcl.backend.prepare(MODEL, "CUDA")

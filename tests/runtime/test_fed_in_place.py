"""On a CPU a large input is read where the caller has it, however that is aligned."""

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.runtime.opencl.context import Context
from onnxcl.storage.container import aligned_bytes
from tests.support import assert_close, make_model, open_session


def at_offset(x, offset):
    moved = np.ndarray(x.shape, x.dtype, aligned_bytes(offset + x.nbytes), offset)
    moved[...] = x
    return moved


@pytest.mark.parametrize("device", ["cpu", "pocl"])
def test_an_input_is_read_at_any_offset(device, monkeypatch):
    x, around, offsets = np.arange(2**17, dtype=np.float32).reshape(-1, 16) % 7 - 3, Context.around, []

    def noting(*arguments):
        found = around(*arguments)
        offsets.append(found and found[1])
        return found

    monkeypatch.setattr(Context, "around", noting)
    session = open_session(make_model([make_node("Relu", ["x"], ["y"])], {"x": x}), device)
    for offset in (16, 0, 4, 240):
        assert_close(session.run(None, {"x": at_offset(x + offset % 3, offset)}), [np.maximum(x + offset % 3, 0)], 0)
    assert offsets == [16, 0, None, 240]


@pytest.mark.parametrize(
    "width", [16, pytest.param(32, marks=pytest.mark.slow), pytest.param(64, marks=pytest.mark.slow)]
)
def test_the_right_side_of_a_product_may_be_loosely_aligned(width):
    x = np.arange(2**17, dtype=np.float32).reshape(-1, width) % 7 - 3
    feed = {"a": at_offset(x.T, 48), "b": at_offset(x, 16)}
    session = open_session(make_model([make_node("MatMul", ["a", "b"], ["y"])], feed))
    assert_close(session.run(None, feed), [x.T @ x], 0)

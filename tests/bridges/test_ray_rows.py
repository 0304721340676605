"""A row's result does not depend on the rows that Ray happens to put beside it."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from tests.support import assert_close, make_model, run_onnxruntime

FEED = {"x": np.float32([[1, 2], [30, 4], [5, 6]])}


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([make_node("DynamicQuantizeLinear", ["x"], ["y", "scale", "zero"])], "mixes the rows"),
        ([make_node("Trilu", ["x"], ["y"])], "cannot be followed"),
    ],
)
def test_coupled_rows_run_alone(nodes, cause):
    model = make_model(nodes, FEED)
    with pytest.warns(UserWarning, match=cause):
        result = onnxcl.RayPredictor(model, fallback="error")(FEED)["y"]
    assert_close([result], [np.concatenate([run_onnxruntime(model, {"x": row[None]})[0] for row in FEED["x"]])])


def test_rows_that_only_cannot_be_followed_stay_in_their_batch(recwarn):
    model = make_model([make_node("Cast", ["x"], ["y"], to=8)], FEED)
    result = onnxcl.RayPredictor(model, fallback="allow")(FEED)["y"]
    assert result.tolist() == [["1", "2"], ["30", "4"], ["5", "6"]] and not recwarn

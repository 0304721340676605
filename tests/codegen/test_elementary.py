import math

import numpy as np
import pytest
from onnx.helper import make_node

from tests.support import make_model, run_onnxcl

EXACT = {"Exp": np.exp, "Erf": np.vectorize(math.erf), "Tanh": np.tanh}


@pytest.mark.parametrize("device", ["cpu", "pocl"])
def test_our_own_functions_are_within_two_units_in_the_last_place(device):
    patterns = np.arange(0, 2**32, 21481, np.uint32).view(np.float32)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 88.72, 88.73, -87.4, -103.9, -104, 0.9, 0.625, 4]
    x = np.concatenate([patterns, np.linspace(-5, 5, 100_001), np.linspace(-105, 90, 50_001), edges], dtype=np.float32)
    model = make_model([make_node(op, ["x"], [op]) for op in EXACT], {"x": x}, list(EXACT))
    for (op, exact), ours in zip(EXACT.items(), run_onnxcl(model, {"x": x}, device), strict=True):
        with np.errstate(all="ignore"):
            expected = exact(x.astype(np.float64))
            rounded = expected.astype(np.float32)
            finite = np.isfinite(rounded)
            np.testing.assert_array_equal(ours[~finite], rounded[~finite], op)
            assert (abs(ours - expected) / np.spacing(abs(rounded)))[finite].max() <= 2, op
            assert (np.signbit(ours) == np.signbit(rounded))[finite].all(), op

import numpy as np
import onnx
import pytest

from tests.operators.packing import Case, normal, pack, run_reference
from tests.support import assert_close, run_onnxcl

DOMAIN = "ai.onnx.preview.training"


@pytest.mark.parametrize("count", [0, 3])
def test_updates_agree_with_the_reference(count):
    tensors = [abs(normal(size, seed=role)) for role in range(4) for size in (3, 5)]
    inputs = np.array(0.1, np.float32), np.array(count), *tensors
    shared = {"norm_coefficient": 0.01}
    cases = [
        Case("Momentum", *inputs[:8], alpha=0.9, beta=0.5, mode="standard", outputs=4, **shared),
        Case("Momentum", *inputs[:2], *tensors[:6:2], alpha=0.9, beta=0.5, mode="nesterov", outputs=2, **shared),
        Case("Adagrad", *inputs[:8], decay_factor=0.2, outputs=4, **shared),
        Case("Adam", *inputs, alpha=0.8, beta=0.9, norm_coefficient_post=0.1, outputs=6, **shared),
    ]
    model, feed = pack(cases, 21)
    model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
    for node in model.graph.node:
        node.domain = DOMAIN
    assert_close(run_onnxcl(model, feed), [np.float32(y) for y in run_reference(model, feed)])

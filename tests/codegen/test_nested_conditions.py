import numpy as np
from onnx.helper import make_node

from tests.support import assert_close, make_model, open_session, run_onnxruntime


def test_a_table_padded_to_a_changing_length_stays_zero_outside():
    """VITS's relative attention. Packing this operand nests two conditions, which a driver has miscompiled."""
    random = np.random.default_rng(0)
    nodes = [
        make_node("Shape", ["x"], ["length"], start=0, end=1),
        make_node("Sub", ["length", "five"], ["margin"]),
        make_node("Concat", ["margin", "zero", "margin", "zero"], ["pads"], axis=0),
        make_node("Pad", ["table", "pads"], ["padded"]),
        make_node("Gemm", ["x", "padded"], ["y"], transB=1),
    ]
    feeds = [{"x": random.standard_normal((length, 96), np.float32)} for length in (51, 37, 30)]
    constants = {"table": random.standard_normal((9, 96), np.float32), "five": np.int64([5]), "zero": np.int64([0])}
    model = make_model(nodes, feeds[0], constants=constants)
    session = open_session(model)
    for feed in feeds:
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))

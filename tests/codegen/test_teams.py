"""Work-items that share a row of a reduction on a GPU."""

import numpy as np
from onnx.helper import make_node

from onnxcl.compiler import compile_graph
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxruntime
from tests.targets.devices import described_target


def test_a_long_sum_for_ten_classes_is_shared_although_they_fill_no_vectors():
    random = np.random.default_rng(0)
    feed = {"x": random.standard_normal((1, 512), np.float32)}
    weights = {"w": random.standard_normal((512, 10), np.float32)}
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], feed, constants=weights)
    plan = compile_graph(lower_whole(model, feed), described_target("unknown gpu", cores=32, local_bytes=32768))
    (source,) = plan.kernels.values()
    assert "barrier" in source
    assert_close(open_session(model, backend="gpu").run(None, feed), run_onnxruntime(model, feed))


def test_each_of_several_teams_in_a_group_reads_its_own_total():
    feed = {"x": np.random.default_rng(0).standard_normal((2, 17, 1089), np.float32)}
    node = make_node("LayerNormalization", ["x", "w"], ["y"])
    model = make_model([node], feed, constants={"w": np.ones(1089, np.float32)})
    assert_close(open_session(model, "cpu", backend="gpu").run(None, feed), run_onnxruntime(model, feed))

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.compiler.separate_pools import separate_pools
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.graph import Graph
from onnxcl.graph.primitives import Input, Reduce
from onnxcl.graph.tensor import Tensor
from tests.support import assert_close, make_model, run_onnxcl, run_onnxruntime


@pytest.mark.parametrize(
    ("size", "stride", "axes", "reductions"),
    [(9, 1, (1, 3), 2), (9, 2, (0, 1, 2, 3), 2), (3, 1, (1, 3), 1), (9, 9, (1, 3), 1), (9, 1, (3,), 1)],
)
def test_only_wide_windows_that_overlap_are_separated(size, stride, axes, reductions):
    feed = {"x": np.random.default_rng(0).integers(-9, 9, (20, 23)).astype(FLOAT32)}
    x = Tensor.make(Input("x", (20, 23), FLOAT32))
    graph = Graph({"y": x.window(0, size, stride).window(2, size, stride).sum(axes)})
    separated = separate_pools(graph)
    assert sum(isinstance(node.op, Reduce) for node in separated.nodes) == reductions
    np.testing.assert_array_equal(separated.evaluate(feed)["y"], graph.evaluate(feed)["y"])


def test_wide_pools_agree_with_onnxruntime():
    feed = {"x": np.random.default_rng(0).standard_normal((2, 3, 21, 19), np.float32)}
    nodes = [
        make_node("MaxPool", ["x"], ["a", "at"], kernel_shape=[9, 5], pads=[4, 1, 2, 3], dilations=[1, 2]),
        make_node("AveragePool", ["x"], ["b"], kernel_shape=[7, 9], pads=[3] * 4, strides=[1, 2], ceil_mode=1),
    ]
    model = make_model(nodes, feed, ["a", "at", "b"])
    assert_close(run_onnxcl(model, feed), run_onnxruntime(model, feed), 1e-5)


def test_the_sums_of_a_line_may_be_beyond_a_half():
    feed = {"x": np.full((1, 16, 24, 24), 30_000, np.float32)}
    model = make_model([make_node("AveragePool", ["x"], ["y"], kernel_shape=[9, 9])], feed)
    assert_close(run_onnxcl(model, feed, precision="fp16"), run_onnxruntime(model, feed), 1e-3)

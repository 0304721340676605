import numpy as np
import pytest
from onnx.helper import make_node

from tests.support import assert_close, make_model, open_session, run_onnxcl, run_onnxruntime

SHAPES = [((37, 48), [1, 0]), ((64, 23), [1, 0]), ((2, 20, 5, 6), [0, 2, 3, 1]), ((2, 5, 9, 3), [0, 3, 1, 2])]


@pytest.mark.parametrize("device", ["cpu", pytest.param("pocl", marks=pytest.mark.slow)])
def test_tiles_cover_a_transposition_whatever_divides_its_sizes(device):
    feed = {f"x{n}": np.arange(np.prod(shape), dtype="f").reshape(shape) for n, (shape, _) in enumerate(SHAPES)}
    nodes = [make_node("Transpose", [f"x{n}"], [f"y{n}"], perm=order) for n, (_, order) in enumerate(SHAPES)]
    model = make_model(nodes, feed, [node.output[0] for node in nodes])
    expected = [x.transpose(order) for x, (_, order) in zip(feed.values(), SHAPES, strict=True)]
    assert_close(run_onnxcl(model, feed, device), expected, 0)


def test_a_depthwise_convolution_transposes_its_image_once():
    random = np.random.default_rng(0)
    feed, weights = {"x": random.standard_normal((1, 16, 9, 8), np.float32)}, random.random((16, 1, 5, 5), np.float32)
    model = make_model([make_node("Conv", ["x", "w"], ["y"], group=16, pads=[2] * 4)], feed, constants={"w": weights})
    session = open_session(model, "cpu")
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert len(session.explain(feed).launches) == 3

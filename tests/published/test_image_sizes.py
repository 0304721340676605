import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from tests.published.hub import open_onnxruntime
from tests.support import assert_close, make_model

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)


def classifier():
    """The layers of a ResNet and of a MobileNet, once each."""
    shapes = {"stem": (16, 3, 7, 7), "body": (16, 16, 3, 3), "depthwise": (16, 1, 3, 3), "wide": (32, 16, 1, 1)}
    weights = {name: RANDOM.normal(0, 0.2, shape).astype("f4") for name, shape in (shapes | {"head": (32, 10)}).items()}
    nodes = [
        make_node("Conv", ["x", "stem"], ["a"], strides=[2, 2], pads=[3] * 4),
        make_node("Relu", ["a"], ["b"]),
        make_node("MaxPool", ["b"], ["c"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        make_node("Conv", ["c", "body"], ["d"], pads=[1] * 4),
        make_node("Add", ["c", "d"], ["e"]),
        make_node("Conv", ["e", "depthwise"], ["f"], group=16, strides=[2, 2], auto_pad="SAME_UPPER"),
        make_node("Conv", ["f", "wide"], ["g"]),
        make_node("Relu", ["g"], ["features"]),
        make_node("GlobalAveragePool", ["features"], ["h"]),
        make_node("Flatten", ["h"], ["i"]),
        make_node("Gemm", ["i", "head"], ["y"]),
    ]
    return make_model(nodes, {"x": np.zeros((1, 3, 1, 1), np.float32)}, ("features", "y"), weights)


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 3, *RANDOM.integers(32, 200, 2)) for _ in range(60)],
        [(batch, 3, 40, 40) for batch in RANDOM.permutation(32) + 1],
    ],
    ids=["image", "batch"],
)
def test_every_size_takes_few_kernels_and_bounded_memory(shapes, empty_cache):
    model = classifier()
    session, stats = onnxcl.InferenceSession(model, fallback="error"), []
    judge = open_onnxruntime(model.SerializeToString())
    for shape in shapes:
        feed = {"x": RANDOM.standard_normal(shape, np.float32)}
        assert_close(session.run(None, feed), judge.run(None, feed), 1e-4)
        stats.append(session.stats())
    assert 0 < stats[-1].kernels_built <= 3 * stats[0].kernels_built
    largest = onnxcl.InferenceSession(model, fallback="error")
    largest.run(None, {"x": np.zeros(np.max(shapes, axis=0), np.float32)})
    assert max(s.arena_bytes for s in stats) <= 4 * largest.stats().arena_bytes

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.compiler import compile_graph
from onnxcl.plan.target import Options
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.weights import Weights
from tests.support import assert_close, lower_whole, make_model, run_onnxruntime

RANDOM = np.random.default_rng(0)
FEED = {"x": RANDOM.standard_normal((6, 8, 12, 12), np.float32), "gain": RANDOM.random((6, 1, 1, 1), np.float32)}
CONSTANTS = {
    "w": RANDOM.standard_normal((8, 8, 3, 3), np.float32),
    "each": RANDOM.standard_normal((6, 8, 1, 1), np.float32),
    "first": [0],
}


@pytest.mark.parametrize(
    ("last", "parts"),
    [
        (make_node("Add", ["scaled", "each"], ["y"]), 3),
        (make_node("ReduceMax", ["scaled", "first"], ["y"]), 1),
        (make_node("Softmax", ["scaled"], ["y"], axis=0), 1),
        (make_node("Transpose", ["scaled"], ["y"], perm=[1, 0, 2, 3]), 1),
    ],
    ids=lambda x: getattr(x, "op_type", x),
)
def test_a_batch_goes_in_parts_only_if_its_rows_stay_apart(last, parts, monkeypatch):
    monkeypatch.setattr("onnxcl.compiler.cpu_relays._SHORT_ITERATION", 0)  # as in a network of real size
    nodes = [
        make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        make_node("GlobalAveragePool", ["c"], ["means"]),
        make_node("Mul", ["c", "gain"], ["scaled"]),
        last,
    ]
    model, context = make_model(nodes, FEED, ["y", "means"], CONSTANTS), open_context(choose_device("cpu"))
    target = context.target(Options(relays=True))
    two_rows = target.cpu_costs._replace(shared_cache_bytes=2 * 4 * 8 * 12 * 12 // target.cores + 4)
    plan = compile_graph(lower_whole(model, FEED), replace(target, cpu_costs=two_rows))
    executable = Executable(plan, context, None, Weights(), str)
    assert_close(executable.run(executable.frame({}), FEED).values(), run_onnxruntime(model, FEED))
    assert max(launch.loop[1] if launch.loop else 1 for launch in plan.launches) == parts

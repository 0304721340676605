"""What OpenCL does not promise: that a fill works, or that a launch may take any time."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.compiler import compile_graph
from onnxcl.graph.dims import recording
from onnxcl.plan.target import Options
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.frames import Framer
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.opencl.driver import cl
from onnxcl.runtime.weights import Weights
from tests.chips.chips import CHIPS
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxruntime


def test_sizes_arrive_where_a_fill_writes_zeros(monkeypatch):
    fill = cl.enqueue_fill_buffer
    monkeypatch.setattr(cl, "enqueue_fill_buffer", lambda queue, to, x, *rest: fill(queue, to, np.zeros_like(x), *rest))
    session = open_session(make_model([make_node("Neg", ["x"], ["y"])], {"x": np.zeros(1, np.float32)}))
    feeds = [{"x": np.arange(count, dtype=np.float32)} for count in (5, 6, 70, 9, 5)]
    results = [session.execute(feed)["y"] for feed in feeds]  # without waiting in between
    assert_close([y.numpy() for y in results], [-feed["x"] for feed in feeds], 0)


def layers_and_a_loop():
    random = np.random.default_rng(0)
    feed = {"x": random.standard_normal((3, 200, 24), np.float32)}
    shapes = {"d": (24, 40), "w": (1, 32, 40), "r": (1, 32, 8)}
    nodes = [make_node("MatMul", ["x", "d"], ["a"]), make_node("Softmax", ["a"], ["b"])]
    nodes.append(make_node("LSTM", ["b", "w", "r"], ["y"], hidden_size=8))
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return make_model(nodes, feed, constants=weights), feed


@pytest.mark.parametrize("device", ["cpu", "pocl"])
def test_launches_in_pieces_give_the_same_results(device):
    model, feed = layers_and_a_loop()
    context = open_context(choose_device(device))
    target = context.target(Options(backend="gpu"))
    counts = []
    for rate in (1e12, 1e5):
        costs = target.gpu_costs._replace(operations_per_second=rate)
        with recording():
            plan = compile_graph(lower_whole(model, feed), replace(target, splits_launches=True, gpu_costs=costs))
        executable = Executable(plan, context, None, Weights(), str)
        frame = executable.frame({})
        assert_close([executable.run(frame, feed)["y"]], run_onnxruntime(model, feed))
        counts.append(len(frame.launches))
    assert counts[1] > 3 * counts[0]


def test_a_slow_gpu_gets_a_large_product_in_pieces_of_a_tenth_of_a_second():
    feed = {name: np.broadcast_to(np.float32(0), (8192, 8192)) for name in "ab"}
    target = CHIPS["spirv"].target("fp32")
    with recording():
        plan = compile_graph(lower_whole(make_model([make_node("MatMul", ["a", "b"], ["y"])], feed), feed), target)
    launches = Framer(plan, target.cores, None).frame({}, ["kernel"], None).launches
    seconds = 2 * 8192**3 / (target.cores * target.gpu_costs.operations_per_second)
    items = [size for _, (size, _), _, _ in launches]
    assert seconds > 10 and max(items) / sum(items) * seconds < 0.1
    assert len(launches.cuts) > seconds * 10

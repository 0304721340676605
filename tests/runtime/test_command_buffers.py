"""Calls that repeat are recorded, and what was recorded never outlives its sizes or its buffers."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.runtime.opencl.command_buffers import CommandBuffer
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.opencl.launches import loader_function
from tests.support import assert_close, make_model, open_session, run_onnxruntime

pytestmark = pytest.mark.skipif(
    not (choose_device("cpu")._traits.target.features.has_command_buffers and loader_function("clFlush")),
    reason="no CPU driver here has command buffers that we use",
)
TURN = np.roll(np.eye(8, dtype=np.float32), 1, 1)


@pytest.fixture
def replays(monkeypatch):
    seen, enqueue = [], CommandBuffer.enqueue
    monkeypatch.setattr(CommandBuffer, "enqueue", lambda self: seen.append(1) or enqueue(self))
    return seen


def five_turns():
    names = ["x", "a", "b", "c", "d", "y"]
    nodes = [make_node("MatMul", [names[n], "w"], [names[n + 1]]) for n in range(5)]
    return open_session(make_model(nodes, {"x": TURN}, constants={"w": TURN}), "cpu")


@pytest.mark.parametrize("by_copies", [False, True])
def test_replays_follow_new_data_new_sizes_and_other_arrays(replays, by_copies, monkeypatch):
    if by_copies:
        monkeypatch.setattr(Context, "shares_memory", property(lambda self: False))
    session, random = five_turns(), np.random.default_rng(0)
    for rows, on_device in [(5, False), (6, False), (9000, False), (7, False), (7, True), (7, False)]:
        for _ in range(5):
            x = random.standard_normal((rows, 8), np.float32)
            feed = {"x": onnxcl.to_device(x, session.device) if on_device else x}
            assert_close(session.run(None, feed), [np.roll(x, 5, 1)], 0)
    assert len(replays) >= 12


def test_a_loop_keeps_count_in_a_replay(replays):
    random = np.random.default_rng(0)
    feed = {"x": random.standard_normal((6, 2, 3), np.float32)}
    weights = {"w": random.standard_normal((1, 20, 3), np.float32), "r": random.standard_normal((1, 20, 5), np.float32)}
    model = make_model([make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=5)], feed, constants=weights)
    session = open_session(model, "cpu", backend="gpu")
    for _ in range(4):
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert replays

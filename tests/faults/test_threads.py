import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.engine.engine import Engine
from onnxcl.runtime.opencl.context import Context
from tests.support import make_model, open_session

TABLE = np.float32(np.arange(50 * 64).reshape(50, 64) % 11)
WEIGHTS = np.float32(np.arange(64 * 48).reshape(64, 48) % 5)
NODES = [make_node("Gather", ["table", "i"], ["rows"], "look"), make_node("MatMul", ["rows", "w"], ["y"])]
MODEL = make_model(NODES, {"i": np.zeros(1, np.int64)}, constants={"table": TABLE, "w": WEIGHTS})
WAYS = (
    lambda session, feed: session.run(None, feed)[0],
    lambda session, feed: session.execute(feed)["y"].numpy(),
    lambda session, feed: session.execute({"i": onnxcl.to_device(feed["i"], session.device)})["y"].wait().numpy(),
    lambda session, feed: list(session.stream([feed] * 3))[2][0],
)


@pytest.mark.parametrize("calls", [20, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("may_share", [True, False], ids=["as it is", "by copies"])
def test_sixteen_threads_get_their_own_results_and_their_own_errors(may_share, calls, monkeypatch):
    if not may_share:
        monkeypatch.setattr(Context, "shares_memory", property(lambda link: False))
    session = open_session(MODEL)

    def work(number):
        random = np.random.default_rng(number)
        for call in range(calls):
            indices, way = random.integers(50, size=random.choice([2, 3, 70 + number, 1500 + call])), WAYS[call % 4]
            if number % 4 == 0 and call % 3 == 0:
                indices[-1] = 50
                with pytest.raises(onnxcl.InputError, match=r"look.*out of range"):
                    way(session, {"i": indices})
            else:
                assert np.array_equal(way(session, {"i": indices}), TABLE[indices] @ WEIGHTS)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))


def test_a_shape_that_has_a_plan_does_not_wait_while_another_compiles(monkeypatch):
    session, warm, new = open_session(MODEL), np.array([1, 2]), np.array([3, 4, 5])
    session.run(None, {"i": warm})
    has_begun, may_end, build, builds = threading.Event(), threading.Event(), Engine.compile, []

    def slow_build(*arguments):
        builds.append(has_begun.set())
        may_end.wait()
        return build(*arguments)

    monkeypatch.setattr(Engine, "compile", slow_build)
    with ThreadPoolExecutor(3) as pool:
        try:
            compiling = [pool.submit(session.run, None, {"i": new}) for _ in range(2)]
            assert has_begun.wait(60)
            assert np.array_equal(pool.submit(session.run, None, {"i": warm}).result(60)[0], TABLE[warm] @ WEIGHTS)
        finally:
            may_end.set()
    assert all(np.array_equal(call.result()[0], TABLE[new] @ WEIGHTS) for call in compiling)
    assert len(builds) == 1

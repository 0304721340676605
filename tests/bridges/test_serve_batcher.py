"""What a compilation, or a request that nobody waits for, does to a model's other requests."""

import contextlib
import threading
import time

import numpy as np
import onnx.parser
import pytest
from onnx.helper import make_node

from onnxcl.bridges.serve.batcher import Batcher
from onnxcl.engine import drivers
from onnxcl.engine.engine import Engine
from tests.support import make_model, open_session

X = np.arange(8, dtype=np.float32).reshape(4, 2)
NEGATE = make_model([make_node("Neg", ["x"], ["y"])], {"x": X})
HALVE = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
    halve (float x) => (float y) {
        go = Constant <value = bool {1}> ()
        y = Loop ("", go, x) <body = once (int64 i, bool c, float a) => (bool more, float b) {
            two = Constant <value = float {2}> ()
            b = Div (a, two)
            more = Greater (b, two)
        }>
    }""")


@contextlib.contextmanager
def batching(session, rows=1, wait=0):
    calls = []
    batcher = Batcher("m", session, ["y"], rows, wait, lambda requests, seconds: calls.append(requests))
    yield batcher, calls
    assert batcher.close(time.monotonic() + 60)


@pytest.fixture
def compiling(monkeypatch):
    """A session with a plan for one row, and events: its next compilation has begun, and may end."""
    session, has_begun, may_end, build = open_session(NEGATE), threading.Event(), threading.Event(), Engine.compile
    session.run(None, {"x": X[:1]})

    def slow_build(*arguments):
        has_begun.set()
        may_end.wait()
        return build(*arguments)

    monkeypatch.setattr(Engine, "compile", slow_build)
    yield session, has_begun, may_end
    may_end.set()


def test_a_warm_shape_passes_those_that_wait_for_the_compiler(compiling):
    session, has_begun, may_end = compiling
    with batching(session) as (batcher, _):
        cold = [batcher.submit({"x": X[:rows]}) for rows in (3, 3, 4)]
        assert has_begun.wait(60)
        assert np.array_equal(batcher.submit({"x": X[3:]}).result(60)["y"], -X[3:])
        may_end.set()
        assert [each.result(60)["y"].tolist() for each in cold] == [(-X[:rows]).tolist() for rows in (3, 3, 4)]


def test_warm_requests_do_not_wait_for_the_plan_of_their_batch(compiling):
    session, has_begun, may_end = compiling
    with batching(session, rows=4, wait=60) as (batcher, _):
        futures = [batcher.submit({"x": row[None]}) for row in X]
        assert np.array_equal([each.result(60)["y"][0] for each in futures], -X)
        assert has_begun.wait(60)
        may_end.set()


def test_a_cancelled_request_is_not_run(compiling):
    session, has_begun, may_end = compiling
    with batching(session) as (batcher, calls):
        first, *abandoned, last = [batcher.submit({"x": X}) for _ in range(6)]
        assert has_begun.wait(60) and all(each.cancel() for each in abandoned)
        may_end.set()
        assert np.array_equal([first.result(60)["y"], last.result(60)["y"]], [-X, -X])
    assert calls == [1, 1]


def test_an_endless_loop_ends_with_its_request(monkeypatch):
    session, has_begun, drive = open_session(HALVE), threading.Event(), drivers.drive
    session.run(None, {"x": np.array(48, np.float32)})
    monkeypatch.setattr(drivers, "drive", lambda *arguments: has_begun.set() or drive(*arguments))
    with batching(session) as (batcher, _):
        endless = batcher.submit({"x": np.array(np.inf, np.float32)})
        assert has_begun.wait(60) and endless.cancel()
        assert batcher.submit({"x": np.array(48, np.float32)}).result(60)["y"] == 1.5


def test_requests_are_not_joined_if_the_model_mixes_its_rows():
    session = open_session(make_model([make_node("Softmax", ["x"], ["y"], axis=0)], {"x": X}))
    session.run(None, {"x": X})
    with pytest.warns(UserWarning, match="mixes the rows"), batching(session, rows=4, wait=60) as (batcher, _):
        futures = [batcher.submit({"x": row[None]}) for row in X]
        assert [each.result(60)["y"].tolist() for each in futures] == [[[1, 1]]] * 4

"""Ctrl-C ends work that would otherwise go on for hours, and the device is then as good as before."""

import gc
import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import onnx
import onnx.parser
import pytest

import onnxcl
from onnxcl.engine import isolation
from onnxcl.runtime.opencl import pacing, program
from tests.inference.services import answer, dense, rows, weights
from tests.support import assert_close, make_model, open_session


@contextmanager
def interrupted(after):
    gc.collect()  # now, since Python ignores a KeyboardInterrupt that lands in a finalizer
    timer = threading.Timer(after, os.kill, [os.getpid(), signal.SIGINT])
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()


def loop(step):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (int64 turns, float[n,n] x) => (float[n,n] y) <bool go = {{1}}> {{
            y = Loop(turns, go, x) <body = b (int64 i, bool c, float[n,n] v) => (bool d, float[n,n] w) {{
                d = Identity(c) w = {step} }}> }}""")


@pytest.mark.parametrize("call", ["run", "execute"])
def test_a_long_plan_stops(call, monkeypatch):
    """Its 50,000 products of 2 GFLOP are one plan."""
    monkeypatch.setattr(pacing, "_PART", 2**31)
    session, x = open_session(loop("MatMul(v, x)"), "cpu"), np.eye(1024, dtype=np.float32)
    for turns in (2, 3):
        session.run(None, {"turns": np.array(turns), "x": x})
    feed = {"turns": np.array(50_000), "x": x}
    with interrupted(0.5):
        session.run(None, feed) if call == "run" else session.execute(feed)["y"].wait()
    assert_close(session.run(None, {"turns": np.array(7), "x": 2 * x}), [256 * x])


def test_a_loop_that_the_host_drives_stops():
    session, x = open_session(loop("Neg(v)")), np.eye(2, dtype=np.float32)
    with interrupted(0.7):
        session.run(None, {"turns": np.array(2**62), "x": x})
    assert_close(session.run(None, {"turns": np.array(3), "x": x}), [-x])


def test_a_build_stops(monkeypatch, tmp_path):
    """This build takes until it is released, and as in a driver, no signal reaches it."""
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    released, build = threading.Event(), program._built

    def slowly(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        if not released.is_set():
            os.kill(os.getpid(), signal.SIGINT)
        released.wait()
        return build(*arguments)

    monkeypatch.setattr(program, "_built", slowly)
    session = open_session(dense(w := weights()))
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run(None, {"x": rows(2)})
    finally:
        released.set()
    assert_close(session.run(None, {"x": rows(2)}), answer(rows(2), w))


def test_the_fallback_stops():
    """A process that has been suspended stands for a node that takes for ever."""
    x = np.float32([1, -1])
    model = make_model([onnx.helper.make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml")], {"x": x})
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    session = onnxcl.InferenceSession(model, fallback="allow")
    session.run(None, {"x": x})
    (child := isolation._idle[-1]._child.process).send_signal(signal.SIGSTOP)
    with interrupted(0.2):
        session.run(None, {"x": x})
    assert child.returncode == -signal.SIGKILL
    assert session.run(None, {"x": x})[0].tolist() == [1, 0]

"""What a first call holds in memory, writes to the cache, and shows."""

import gc
import io
import time

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.engine import archive, compiling
from onnxcl.runtime.opencl.context import open_context
from onnxcl.storage import cache
from onnxcl.storage.container import mapping_of
from tests.support import assert_close, make_model

WEIGHTS = np.random.default_rng(0).standard_normal((768, 768), np.float32)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": WEIGHTS}, constants={"w": WEIGHTS})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    return tmp_path / "model.onnx"


def multiplies(session, rows):
    assert_close(session.run(None, {"x": WEIGHTS[:rows]}), [WEIGHTS[:rows] @ WEIGHTS])


def test_weights_stay_in_the_cache_s_copy_whatever_becomes_of_their_file(path):
    session = onnxcl.InferenceSession(path, fallback="error")
    path.with_name("weights").write_bytes(b"")
    assert mapping_of(session._origin.model.initializer("w")) is not None
    multiplies(session, 1)
    assert np.array_equal(onnx.numpy_helper.to_array(session._origin.model.proto.graph.initializer[0]), WEIGHTS)


def test_a_cpu_s_plans_share_a_large_matrix_and_its_file(path):
    session = onnxcl.InferenceSession(path, device="cpu", fallback="error")
    before = session.device.live_bytes
    for rows in (1, 2, 50):
        multiplies(session, rows)
    assert session.device.live_bytes - before < 1.5 * WEIGHTS.nbytes
    assert sum(entry.size for entry in cache.entries("weights")) < 1.5 * WEIGHTS.nbytes


def test_a_cpu_s_stored_plans_map_their_weights_once(path, monkeypatch):
    with onnxcl.InferenceSession(path, device="cpu", fallback="error") as session:
        for rows in (1, 2, 50):
            multiplies(session, rows)
    loaded, load = [], archive.Archive.load
    monkeypatch.setattr(archive.Archive, "load", lambda *given: loaded.append(load(*given)) or loaded[-1])
    session = onnxcl.InferenceSession(path, device="cpu", fallback="error")
    for rows in (1, 50):
        multiplies(session, rows)
    first, second = (mapping_of(max(stored.plan.weights, key=np.size)) for stored in loaded)
    assert first is second is not None


def test_a_plan_that_is_stored_behind_the_call_is_there_after_close(path, monkeypatch):
    monkeypatch.setattr(archive, "_BULKY", 1)
    with onnxcl.InferenceSession(path, fallback="error") as session:
        multiplies(session, 3)
    monkeypatch.setattr("onnxcl.compiler.compile_graph", None)
    multiplies(onnxcl.InferenceSession(path, fallback="error"), 3)


def test_a_large_result_is_the_caller_s_for_as_long_as_any_view_of_it_lives():
    x = np.ones(2**17, np.float32)
    session = onnxcl.InferenceSession(make_model([make_node("Neg", ["x"], ["y"])], {"x": x}), fallback="error")
    kept = [session.run(None, {"x": x * n})[0].reshape(2, -1)[1, ::2] for n in range(5)]
    for n in range(5):
        session.run(None, {"x": x * 9})
        assert (kept.pop(0) == -n).all()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_only_on_a_terminal_and_clears_its_line(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(compiling, "_QUIET_SECONDS", 0)
    with pytest.raises(KeyError), compiling.compiling(open_context(onnxcl.devices()[0])):
        while is_terminal and not stream.getvalue():
            time.sleep(0.01)
        raise KeyError
    assert ("onnxcl is compiling" in stream.getvalue()) == is_terminal
    assert not stream.getvalue().rstrip("\r").rpartition("\r")[2].strip()
    assert gc.isenabled()

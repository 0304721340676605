import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.importer import lower
from onnxcl.storage import cache
from tests.inference.services import answer, dense, rows, weights
from tests.support import assert_close, make_model, open_session

WIDTH = 600  # so that the weights are mapped, not read
W, OTHER, X = weights(WIDTH), weights(WIDTH, seed=1), rows(4, WIDTH)
SCRIPT = """
import sys, numpy, onnxcl
session = onnxcl.InferenceSession(sys.argv[1])
numpy.save(sys.argv[2], session.run(None, {"x": numpy.load(sys.argv[2])})[0])
print(session.get_outputs()[0].type, *{"onnx", "onnxruntime", "jinja2", "onnxcl.compiler"} & set(sys.modules))
"""


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(dense(W), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def check(source, w=W, x=X):
    assert_close(open_session(source).run(None, {"x": x}), answer(x, w))


def test_a_cached_start_imports_neither_onnx_nor_the_compiler(path, tmp_path):
    onnxcl.InferenceSession(path).run(None, {"x": X})
    np.save(data := tmp_path / "data.npy", X)
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, path, data], text=True).split() == ["tensor(float)"]
    assert_close([np.load(data)], answer(X, W))


def test_bytes_are_lowered_once(path, monkeypatch):
    check(path.read_bytes())
    check(dense(OTHER).SerializeToString(), OTHER)
    monkeypatch.delattr(lower, "lower")
    check(path.read_bytes())


def test_a_changed_file_is_noticed_despite_its_size_and_date(path):
    check(path)
    before = path.stat()
    path.write_bytes(dense(OTHER).SerializeToString())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    check(path, OTHER)


def test_changed_external_weights_are_noticed(path, monkeypatch):
    onnx.save(dense(W), path, save_as_external_data=True, location="w.bin")
    check(path)
    with monkeypatch.context() as patch:
        patch.delattr(lower, "lower")
        check(path)
    path.with_name("w.bin").write_bytes(OTHER.tobytes())
    check(path, OTHER)
    path.with_name("w.bin").unlink()
    with pytest.raises(onnxcl.ModelError, match="weights"):
        check(path)


@pytest.mark.skipif(sys.platform == "win32", reason="there ONNX refuses weights that are open for writing")
def test_weights_that_are_changed_through_a_memory_map_are_noticed(path):
    """Only the first write to a page changes the file's times."""
    onnx.save(dense(W), path, save_as_external_data=True, location="w.bin")
    mapped = np.memmap(path.with_name("w.bin"), np.float32, "r+", shape=W.shape)
    for w in (W, OTHER, -OTHER):
        mapped[:] = w
        check(path, w)


def test_editing_a_model_proto_leaves_its_earlier_session_alone():
    session = open_session(model := dense(W))
    model.graph.initializer[0].raw_data = OTHER.tobytes()
    assert_close(session.run(None, {"x": X}), answer(X, W))


def test_a_session_keeps_its_model_when_the_file_and_the_cache_go(path):
    check(path)
    session = open_session(path)
    assert_close(session.run(None, {"x": X}), answer(X, W))
    onnx.save(dense(OTHER), path)
    cache.trim(0)
    for x in (X, rows(7, WIDTH)):
        assert_close(session.run(None, {"x": x}), answer(x, W))


@pytest.mark.parametrize("kind", ["weights", "plans", "models"])
@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[: len(x) // 2] + x[len(x) // 2 :][::-1]])
def test_a_damaged_entry_costs_one_compilation(path, kind, damage, tmp_path, monkeypatch):
    check(path)
    for entry in list((tmp_path / "cache" / kind).iterdir()):
        entry.write_bytes(damage(entry.read_bytes()))
    check(path)
    monkeypatch.delattr(lower, "lower")
    check(path)


def test_one_flipped_bit_in_the_weights_is_found(path, tmp_path):
    check(path)
    (entry,) = (tmp_path / "cache" / "weights").iterdir()
    contents = bytearray(entry.read_bytes())
    contents[100_003] ^= 0x40
    entry.write_bytes(contents)
    check(path)


def test_earlier_processes_do_not_make_a_small_model_symbolic(path, monkeypatch):
    def symbols(*counts):
        session = open_session(path)
        for x in (rows(count, WIDTH) for count in counts):
            assert_close(session.run(None, {"x": x}), answer(x, W))
        return [len(call.sizes) for call in session._latest]

    assert [symbols(4, 5), symbols(6)] == [[1], [0]]
    monkeypatch.delattr(lower, "lower")
    assert [symbols(4, 9), symbols(6)] == [[1], [0]]


def test_a_restored_plan_still_names_the_node_with_a_bad_index(path):
    feed = {"x": np.array([9])}
    onnx.save(make_model([make_node("Gather", ["t", "x"], ["y"], "pick")], feed, constants={"t": X[0, :3]}), path)
    for _ in range(2):
        with pytest.raises(onnxcl.InputError, match="Gather node 'pick'"):
            open_session(path).run(None, feed)


def test_queued_work_outlives_its_sessions_mapped_weights(path):
    check(path)
    with open_session(path) as session:
        results = [session.execute({"x": X})["y"] for _ in range(30)]
    del session
    assert_close([results[-1].numpy()], answer(X, W))


def test_large_results_stay_the_callers_and_can_be_fed_back(path):
    session, x = open_session(path), rows(200, WIDTH)
    (first,) = session.run(None, {"x": x})
    first.flags.writeable = False
    assert_close(session.run(None, {"x": first}), answer(first, W))
    assert_close([first], answer(x, W))

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.storage import cache
from tests.support import assert_close, make_model, open_session

FEED = {"x": np.array([-1, 2], np.float32)}
MODEL = make_model([make_node("Relu", ["x"], ["y"])], FEED)
SCRIPT = """
import sys, numpy, onnxcl
session = onnxcl.InferenceSession(sys.stdin.buffer.read(), device=sys.argv[1])
print(session.run(None, {"x": numpy.float32([-1, 2])})[0].tolist(), session.stats().kernels_built)
"""


def built_by_a_new_session():
    session = open_session(MODEL)
    assert_close(session.run(None, FEED), [np.array([0, 2], np.float32)])
    return session.stats().kernels_built


@pytest.mark.parametrize("device", ["", "pocl"], ids=["best", "pocl"])
def test_a_second_process_builds_no_kernel_from_source(device, tmp_path):
    def process(seed):
        env = os.environ | {"ONNXCL_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", SCRIPT, device], input=MODEL.SerializeToString(), env=env)

    assert [process("1").strip(), process("2").strip()] == [b"[0.0, 2.0] 1", b"[0.0, 2.0] 0"]


@pytest.mark.parametrize("damage", [lambda x: x[:-20], lambda x: x[:-20] + b"?" * 20, lambda x: b""])
def test_a_damaged_entry_is_built_again(damage, monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    built_by_a_new_session()
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [built_by_a_new_session(), built_by_a_new_session()] == [1, 0]


def test_a_cache_that_cannot_be_written_costs_only_time(monkeypatch, tmp_path):
    (blocked := tmp_path / "a file").touch()
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(blocked))
    assert [built_by_a_new_session(), built_by_a_new_session()] == [1, 1]


def test_the_entry_that_was_used_longest_ago_goes_first(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ONNXCL_CACHE_LIMIT", "35K")
    for name in "abc":
        cache.store("plans", name, bytes(10_000))
        for entry in cache.entries("plans"):
            os.utime(entry.path, (entry.used - 10, entry.used - 10))
    assert cache.load("plans", "a")
    cache.store("plans", "d", bytes(10_000))
    assert [name for name in "abcd" if cache.load("plans", name)] == ["a", "c", "d"]


def test_neither_tuning_results_nor_the_users_files_are_evicted(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ONNXCL_CACHE_LIMIT", "0")
    kept = {tmp_path / "tuning" / f"{'0' * 16}.json", tmp_path / "models" / "mine.onnx"}
    for path in kept:
        path.parent.mkdir()
        path.write_bytes(b"{}")
    assert [built_by_a_new_session(), built_by_a_new_session()] == [1, 1]
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == kept


def test_a_limit_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("ONNXCL_CACHE_LIMIT", "plenty")
    with pytest.raises(onnxcl.InputError, match="ONNXCL_CACHE_LIMIT"):
        cache.store("plans", "a", b"")


@pytest.mark.parametrize("delete", [lambda: cache.discard("weights", "key", "owner"), lambda: cache.trim(0)])
def test_an_entry_that_is_mapped_can_be_deleted_and_stored_again(delete, monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    cache.store_blocks("weights", "key", [("block", b"a" * 2**21)], "owner")
    mapped = cache.load_blocks("weights", "key", "owner").view("block")
    delete()
    assert cache.load_blocks("weights", "key", "owner") is None
    cache.store_blocks("weights", "key", [("block", b"new")], "owner")
    assert cache.load_blocks("weights", "key", "owner").read("block").tobytes() == b"new"
    assert mapped.tobytes() == b"a" * 2**21

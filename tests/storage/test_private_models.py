"""What the cache holds of a model is for its user alone, and goes when the model does."""

import os
import time

import onnx
import pytest
from typer.testing import CliRunner

from onnxcl.cli import app
from onnxcl.importer import lower
from onnxcl.storage import cache, origins
from tests.inference.services import answer, dense, rows, weights
from tests.support import assert_close, open_session

W, X = weights(600), rows(4, 600)


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(dense(W), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def check(source):
    assert_close(open_session(source).run(None, {"x": X}), answer(X, W))


def open_another():
    open_session(dense(weights(2)))


def holders():
    """The files that hold the first weights, which lie together in any layout."""
    files = [file for file in cache.cache_directory().rglob("*") if file.is_file()]
    return [file for file in files if W[0, :4].tobytes() in file.read_bytes()]


@pytest.mark.skipif(os.name != "posix", reason="it reads POSIX modes")
def test_nobody_else_can_read_the_cache(path):
    before = os.umask(0)
    try:
        check(path)
    finally:
        os.umask(before)
    assert len(holders()) == 2
    folder = cache.cache_directory()
    assert {file.stat().st_mode & 0o77 for file in (folder, *folder.rglob("*"))} == {0}


@pytest.mark.parametrize("end", [os.remove, lambda path: onnx.save(dense(weights(3)), path)])
@pytest.mark.parametrize("use", [open_another, lambda: CliRunner().invoke(app, ["cache"])])
def test_a_model_that_is_gone_leaves_the_cache_at_its_next_use(path, end, use):
    check(path)
    use()
    assert holders()
    end(path)
    use()
    assert not holders()


def test_so_does_one_whose_external_weights_are_gone(path):
    onnx.save(dense(W), path, save_as_external_data=True, location="w.bin")
    check(path)
    path.with_name("w.bin").unlink()
    open_another()
    assert not holders()


def test_so_do_the_later_plans_of_a_saved_session(path):
    open_session(dense(W)).save(saved := path.with_suffix(".onnxcl"))
    check(saved)
    assert holders()
    saved.unlink()
    open_another()
    assert not holders()


def test_so_does_what_a_session_compiles_after_its_file_has_gone(path):
    session = open_session(path)
    path.unlink()
    open_another()
    session.run(None, {"x": X})
    open_another()
    assert not holders()


def test_a_model_that_has_moved_is_not_compiled_again(path, monkeypatch):
    check(path)
    monkeypatch.delattr(lower, "lower")
    for name in ("moved.onnx", "again.onnx"):
        check(path := path.rename(path.with_name(name)))


@pytest.mark.parametrize("where", ["in memory", "on another machine"])
def test_a_model_whose_file_cannot_be_seen_leaves_after_a_week_unused(path, monkeypatch, where):
    with monkeypatch.context() as patch:
        patch.setattr(origins.platform, "node", lambda: "elsewhere")
        check(path.read_bytes() if where == "in memory" else path)
    path.unlink()
    now = time.time()
    for days in (6, 8):
        monkeypatch.setattr(origins, "_swept", set())  # as in a new process
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        open_another()
        assert bool(holders()) == (days == 6)


def test_copies_that_the_first_release_left_are_deleted(path):
    (folder := cache.cache_directory() / "models").mkdir(parents=True)
    (folder / ("a" * 64)).write_bytes(W.tobytes())
    open_another()
    assert not holders()

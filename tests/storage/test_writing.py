"""Every kind of file that onnxcl writes, when the disk is full and when the writer is killed."""

import contextlib
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxcl
from onnxcl.data.tensor_files import write_tensors
from onnxcl.engine.tuning import store_tiles
from onnxcl.graph.tiles import Problem, Tile
from onnxcl.inference import exports
from onnxcl.models import demo
from onnxcl.storage.sharing import opener
from onnxcl.storage.writing import write_file, writing
from tests.support import open_session
from tests.training.small_models import classifier, new_trainer

fills_the_disk = pytest.mark.skipif(os.name != "posix", reason="Windows cannot limit the size of a process's files")

WRITERS = {
    "model.onnxcl": lambda path: open_session(classifier()).save(path),
    "run.safetensors": lambda path: new_trainer().save_checkpoint(path),
    "trained.onnx": lambda path: new_trainer().export(path),
    "history.json": lambda path: onnxcl.History({}, [0], [{"loss": 1.0}], [1.0]).save(path),
    "curves.svg": lambda path: onnxcl.History({}, [0], [{"loss": 1.0}], [1.0]).plot(path),
    "results.npz": lambda path: write_tensors(path, {"y": np.zeros(9)}),
}
KILLED = """
import os, pathlib, sys
from onnxcl.storage.writing import writing
with writing(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""


@contextlib.contextmanager
def files_limited_to(size):
    """Writes fail part of the way, as on a full disk."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_onnxcl_is_reading_can_be_written_again(name, tmp_path):
    (path := tmp_path / name).write_bytes(b"old")
    with open(path, "rb", opener=opener) as reader:
        WRITERS[name](path)
        assert reader.read() == b"old" and len(path.read_bytes()) > 3
    assert list(tmp_path.iterdir()) == [path]


@fills_the_disk
@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_is_a_clear_error_and_the_old_file_stays(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    old = path.read_bytes()
    with pytest.raises(onnxcl.InputError, match=f"Cannot write .*{name}.*Make room"), files_limited_to(len(old) // 2):
        WRITERS[name](path)
    assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]


@fills_the_disk
def test_a_full_disk_keeps_the_earlier_tuning_results(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    device = onnxcl.devices()[0]
    old = (path := store_tiles(device, {Problem(1, 2, 3, 4, 5): Tile(4, 4)})).read_bytes()
    with pytest.raises(onnxcl.InputError, match="ONNXCL_CACHE_DIR"), files_limited_to(len(old)):
        store_tiles(device, {Problem(2, 2, 3, 4, 5): Tile(4, 4)})
    assert path.read_bytes() == old


@fills_the_disk
def test_a_full_disk_is_a_clear_error_for_a_conversion(monkeypatch, tmp_path):
    """TensorFlow has no part in the writing."""
    monkeypatch.setattr(exports, "convert_with", lambda settings, path: classifier())
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    with pytest.raises(onnxcl.ConversionError, match="Make room"), files_limited_to(100):
        exports.cached_export(demo.MODEL_PATH)
    assert not list(tmp_path.glob("exports/*"))
    assert exports.cached_export(demo.MODEL_PATH).read_bytes() == classifier().SerializeToString()


def test_a_kill_leaves_the_old_file_and_the_next_write_tidies_up(tmp_path):
    write_file(path := tmp_path / "a[1].bin", b"old")
    assert abs(subprocess.run([sys.executable, "-c", KILLED, path]).returncode) == 9
    assert path.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2
    write_file(path, b"new")
    assert path.read_bytes() == b"new" and list(tmp_path.iterdir()) == [path]


def test_writers_of_one_file_leave_each_others_drafts_alone(tmp_path):
    path = tmp_path / ("long" * 63)
    with writing(path) as slow:
        slow.write(b"last")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda n: write_file(path, bytes([n]) * 50_000), range(64)))
        assert len(set(content := path.read_bytes())) == 1 and len(content) == 50_000
    assert path.read_bytes() == b"last" and list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="it makes a link and reads POSIX modes")
def test_a_link_stays_a_link_and_a_private_file_private(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    write_file(link, b"new")
    assert link.is_symlink() and target.read_bytes() == b"new" and stat.S_IMODE(target.stat().st_mode) == 0o600


@pytest.mark.skipif(os.name != "posix", reason="it makes a FIFO")
def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe, b"through")
        assert reader.read() == b"through" and pipe.is_fifo()

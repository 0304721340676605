"""Whatever happens to the cache as a whole costs time, and nothing else."""

import contextlib
import errno
import json
import os
import shutil
import subprocess
import sys
from itertools import count

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from onnxcl.engine.tuning import load_tiles, store_tiles
from onnxcl.graph.tiles import Problem, Tile
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.storage import cache
from tests.support import make_model, open_session

X = np.ones((2, 600), np.float32)
WEIGHTS = np.float32(np.arange(600 * 600).reshape(600, 600) % 7)  # enough to be mapped rather than read
MODEL = make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, constants={"w": WEIGHTS})
SCRIPT = """
import os, sys, numpy, onnxcl
from onnxcl.storage import sharing
path, sessions, last_write = sys.argv[1], int(sys.argv[2]), [int(sys.argv[3])]

def replace(draft, target, replace=sharing.replace):
    last_write[0] -= 1
    if not last_write[0]:
        os.truncate(draft, draft.stat().st_size // 2)
        os.kill(os.getpid(), 9)
    return replace(draft, target)

sharing.replace = replace
expected = (numpy.arange(600 * 600).reshape(600, 600) % 7).sum(0)
for _ in range(sessions):
    session = onnxcl.InferenceSession(path)
    assert (session.run(None, {"x": numpy.ones((2, 600), "f")})[0] == expected).all()
print(session.stats().kernels_built)
"""


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "cache"


def built(folder):
    session = open_session(folder.parent / "model.onnx")
    assert np.array_equal(session.run(None, {"x": X})[0], X @ WEIGHTS)
    return session.stats().kernels_built


def command(folder, sessions=1, last_write=0):
    return [sys.executable, "-c", SCRIPT, str(folder.parent / "model.onnx"), str(sessions), str(last_write)]


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def into_folder(path, other):
    path.unlink()
    path.mkdir()


DAMAGE = {
    "cut short": lambda path, other: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "another entry": lambda path, other: path.write_bytes(other),
    "a later version": lambda path, other: path.write_bytes(
        path.read_bytes().replace(b"cache 1\n", b"cache 2\n", 1).replace(b"onnxcl\n\x01", b"onnxcl\n\x02", 1)
    ),
    "a folder": into_folder,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_entry_may_be_damaged_or_foreign(damage, folder):
    built(folder)
    contents = [path.read_bytes() for path in files(folder)]
    for number, path in enumerate(files(folder)):
        DAMAGE[damage](path, contents[number - 1])
    assert built(folder) == 1
    assert built(folder) == (damage == "a folder")


def test_the_disk_may_fill_up_in_any_write(folder, monkeypatch):
    built(folder)
    programs = shutil.copytree(folder / "programs", folder.parent / "programs")
    kernels = shutil.copytree(folder / "kernels", folder.parent / "kernels")
    replacing, total = cache.replacing, len(files(folder))

    @contextlib.contextmanager
    def filling(path, mode):
        with replacing(path, mode) as file:
            yield file
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")

    for room in range(total - 1):
        shutil.rmtree(folder)
        for kept in (programs, kernels) if room else ():  # a build each time would only slow the test
            shutil.copytree(kept, folder / kept.name)
        writes = count(1)
        with monkeypatch.context() as patch:
            patch.setattr(cache, "replacing", filling)
            built(folder)
        assert not list(folder.rglob("*.part"))
        assert built(folder) == (room == 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda file: [file],
        lambda file: file | {"version": 2},
        lambda file: (
            file | {"results": [{"problem": file["results"][0]["problem"], "tile": {"rows": 4.0, "columns": 4}}]}
        ),
        lambda file: file | {"results": [file["results"][0] | {"problem": dict.fromkeys(Problem._fields)}]},
    ],
)
def test_foreign_tuning_results_count_as_none(change, folder):
    device, tiles = choose_device(), {Problem(1, 2, 3, 4, 5): Tile(4, 4)}
    path = store_tiles(device, tiles)
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    assert load_tiles(device) == {}
    store_tiles(device, tiles)
    assert load_tiles(device) == tiles


@pytest.mark.slow
def test_a_process_may_be_killed_in_any_write(folder):
    for last_write in count(1):
        shutil.rmtree(folder, ignore_errors=True)
        if not (status := subprocess.run(command(folder, last_write=last_write)).returncode):
            break
        assert status == -9
        built(folder)
        assert built(folder) == 0
        cache.trim(0)
        assert not files(folder)
    assert last_write > 5


@pytest.mark.slow
def test_eight_processes_fill_one_cache_while_it_is_being_cleared(folder):
    processes = [subprocess.Popen(command(folder, sessions=3)) for _ in range(8)]
    for process in processes[:4]:
        while process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            cache.trim(0)
    assert [process.wait() for process in processes] == [0] * 8
    built(folder)
    assert built(folder) == 0


@pytest.mark.slow
@pytest.mark.parametrize("device", ["", "pocl"], ids=["best", "pocl"])
@pytest.mark.parametrize("options", ["ro", "size=4k", "size=64k"])
def test_a_home_that_is_read_only_or_full_costs_only_time(options, device, folder):
    """The drivers keep caches there too."""
    assert in_a_home_of_its_own(options, device, folder, command(folder)).strip() == b"1"


@pytest.mark.slow
def test_a_disk_that_fills_under_pocl_is_an_error_until_there_is_room(folder):
    script = """
import contextlib, pathlib, sys, numpy, onnxcl
session, feed = onnxcl.InferenceSession(sys.argv[1]), {"x": numpy.ones((2, 600), numpy.float32)}
with contextlib.suppress(OSError):
    (filler := pathlib.Path.home() / "filler").write_bytes(bytes(2**26))
try:
    session.run(None, feed)
except onnxcl.DeviceError as error:
    print(error)
filler.unlink()
print(session.run(None, feed)[0].sum(dtype=int))
"""
    said = in_a_home_of_its_own("size=40m", "pocl", folder, [sys.executable, "-c", script, command(folder)[3]])
    assert b"is full, and PoCL builds" in said and int(said.split()[-1]) == 2 * WEIGHTS.sum(dtype=int)


def in_a_home_of_its_own(options, device, folder, arguments):
    (home := folder.parent / "home").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    private.append(f'mount -t tmpfs -o {options} none "$HOME" && exec "$0" "$@"')
    env = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    env |= {"HOME": str(home), "ONNXCL_DEVICE": device}
    if not shutil.which("unshare") or subprocess.run([*private, "true"], env=env).returncode:
        pytest.skip("this system allows no file system of a process's own")
    return subprocess.check_output([*private, *arguments], env=env)

"""What holds only on Windows. `make test-windows` names this file; the default suite does not collect it."""

import json
import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.storage.writing import write_file
from tests.bridges.served import serving, wait_until
from tests.support import make_model
from tests.windows.console import OWN_CONSOLE, press_control_c

ONNXCL = Path(sys.executable).with_name("onnxcl.exe")
X = np.float32([1, -2])
NEGATE = make_model([make_node("Neg", ["x"], ["y"])], {"x": X})


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    return path


def started(*command):
    """A program in a console of its own, once it has printed a line."""
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, creationflags=OWN_CONSOLE)
    assert process.stdout.readline()
    return process


def test_a_write_waits_for_a_program_that_holds_the_file_for_a_moment(path):
    threading.Timer(0.1, path.open("rb").close).start()
    write_file(path, b"new")
    assert path.read_bytes() == b"new" and list(path.parent.iterdir()) == [path]


def test_a_file_that_another_program_keeps_open_is_a_clear_error(path):
    with path.open("rb"), pytest.raises(onnxcl.InputError, match=r"Cannot write .*file.*Close the program"):
        write_file(path, b"new")
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_a_read_only_file_is_a_clear_error(path):
    path.chmod(stat.S_IREAD)
    with pytest.raises(onnxcl.InputError, match="it is read-only"):
        write_file(path, b"new")
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_the_null_device_takes_a_file():
    write_file(Path(os.devnull), b"new")
    assert Path(os.devnull).read_bytes() == b""


def test_names_outside_the_code_page_serve_as_paths_and_are_printed(tmp_path):
    (folder := tmp_path / "мои 模型").mkdir()
    model = make_model([make_node("Add", ["x", "w"], ["выход"])], {"x": X}, ["выход"], {"w": np.float32([10, 20])})
    onnx.save(model, folder / "сеть.onnx", save_as_external_data=True, location="веса", size_threshold=0)
    np.save(folder / "вход.npy", X)
    environment = os.environ | {"ONNXCL_CACHE_DIR": str(folder / "кэш"), "TEMP": str(folder), "TMP": str(folder)}

    def printed(*arguments):
        return subprocess.check_output([ONNXCL, *arguments], cwd=folder, env=environment, timeout=300)

    printed("compile", "сеть.onnx", "--shape", "x=2", "-o", "сеть.onnxcl")
    assert b"OK: agrees" in printed("run", "сеть.onnxcl", "-i", "вход.npy", "-o", "итог.npz", "--check")
    assert np.load(folder / "итог.npz")["выход"].tolist() == [11, 18]
    assert json.loads(printed("cache", "--json"))["folder"] == str(folder / "кэш")


def test_control_c_leaves_a_child_to_its_caller():
    program = """
import time
from onnxcl.child import Child
with Child() as child:
    child.call(abs, 0)
    try:
        print(flush=True)
        time.sleep(60)
    except KeyboardInterrupt:
        child.call(time.sleep, 1)
        print(child.call(abs, -7))
"""
    with started(sys.executable, "-c", program) as process:
        press_control_c(process)
        assert (process.stdout.read().strip(), process.wait()) == (b"7", 0)


def test_exec_leaves_control_c_to_its_program():
    program = "import signal, sys, time; signal.signal(2, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)"
    with started(ONNXCL, "exec", "--", sys.executable, "-c", program) as process:
        press_control_c(process)
        assert process.wait() == 9


def test_exec_exits_with_the_code_of_a_crash():
    program = "import ctypes; ctypes.windll.kernel32.ExitProcess(ctypes.c_uint32(0xC0000005))"
    assert subprocess.run([ONNXCL, "exec", "--", sys.executable, "-c", program]).returncode == 0xC0000005


def test_control_break_ends_the_server_in_good_order(tmp_path):
    """Wine cannot deliver that key, so the server raises its signal itself."""
    prelude = """import os, signal, threading, time
def press():
    while not os.path.exists("press"):
        time.sleep(0.05)
    signal.raise_signal(signal.SIGBREAK)
threading.Thread(target=press, daemon=True).start()"""
    with serving(tmp_path, {"negate": NEGATE}, "negate.onnx", prelude=prelude) as server:
        (tmp_path / "press").touch()
        wait_until(server.has_closed)
        assert server.process.wait(60) == 0


def test_the_server_outlives_a_client_that_goes_before_it_is_accepted(tmp_path):
    """Windows reports that as error 64, which Wine does not."""
    prelude = """import asyncio
accept = asyncio.IocpProactor.accept
def fail_once(self, listener):
    asyncio.IocpProactor.accept = accept
    (future := asyncio.Future()).set_exception(OSError(None, "The network name is no longer available", None, 64))
    return future
asyncio.IocpProactor.accept = fail_once"""
    with serving(tmp_path, {"negate": NEGATE}, "negate.onnx", prelude=prelude) as server:
        assert server.infer("negate", x=X).tolist() == [-1, 2]

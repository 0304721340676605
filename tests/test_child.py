import os
import select
import signal
import subprocess
import sys
import time

import pytest

from onnxcl.child import Child, Crashed, Hung


def test_a_child_keeps_its_state_and_what_it_prints_is_no_reply():
    with Child({"WORD": "hello"}, keeps_log=True) as child:
        assert child.call(os.write, 1, b"noise") == 5
        assert child.call(os.getenv, "WORD") == "hello"
        child.call(sys.setrecursionlimit, 1234)
        assert child.call(sys.getrecursionlimit, timeout=600) == 1234
        assert child.call(bytes.upper, b"a" * 2**22) == b"A" * 2**22
        assert child.log() == "noise"
    assert not child.is_alive


def test_a_crash_is_told_from_a_hang():
    with pytest.raises(Crashed) as crash:
        Child().call(os._exit, 3)
    assert (crash.value.status, crash.value.signal) == (3, None)
    with pytest.raises(Hung):
        (child := Child()).call(time.sleep, 3600, timeout=0.1)
    assert child.process.poll() is not None


def test_an_exception_is_a_crash_with_its_traceback_in_the_log():
    with pytest.raises(Crashed):
        (child := Child(keeps_log=True)).call(int, "seven")
    assert child.log().endswith("invalid literal for int() with base 10: 'seven'")


def test_a_child_that_finishes_runs_its_exit_handlers(tmp_path):
    (child := Child()).call(exec, f"import atexit, os; atexit.register(os.mkdir, {str(tmp_path / 'made')!r})")
    child.finish()
    assert (tmp_path / "made").is_dir() and child.process.returncode == 0


def test_a_frozen_program_starts_no_child(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(OSError, match="frozen"):
        Child()


def holding(pipe):
    """A busy program. It and a process that it has started keep `pipe` open."""
    return (
        f"import subprocess, time; held = open({str(pipe)!r}, 'w'); subprocess.Popen(['sleep', '60'], stdout=held); "
        "print('started', file=held, flush=True); time.sleep(60)"
    )


def closes_soon(held):
    return select.select([held], [], [], 30)[0] and held.read() == ""


@pytest.mark.skipif(os.name != "posix", reason="it watches the processes through a named pipe")
def test_what_a_child_has_started_ends_with_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    call = (child := Child()).submit(exec, holding(pipe))
    with pipe.open() as held:
        assert held.readline() == "started\n"
        with pytest.raises(Hung):
            child.wait(call, 0)
        assert closes_soon(held)


@pytest.mark.skipif(os.name != "posix", reason="it watches the processes through a named pipe")
def test_a_busy_child_and_what_it_has_started_end_with_a_caller_that_is_killed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    caller = "import sys; from onnxcl.child import Child; Child().call(exec, sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", caller, holding(pipe)]) as process, pipe.open() as held:
        assert held.readline() == "started\n"
        process.send_signal(signal.SIGKILL)
        assert closes_soon(held)

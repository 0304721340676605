import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.cli.execute import wait_for
from tests.support import make_model

EXEC = [sys.executable, "-m", "onnxcl", "exec"]
PROGRAM = """
import multiprocessing, subprocess, sys
import numpy as np
from onnxruntime import InferenceSession

def work(who, path="relu.onnx"):
    session = InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {"x": np.float32([-1, 2])})
    print(who, y.tolist(), "device" if hasattr(session, "device") else "onnxruntime", flush=True)

if __name__ == "__main__":
    work("parent")
    work("other", "other.onnx")
    if sys.argv[1] == "spawn":
        subprocess.run([sys.executable, "-c", "import program; program.work('subprocess')"], check=True)
    child = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=[sys.argv[1]])
    child.start()
    child.join()
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("relu.onnx", "other.onnx"):
        onnx.save(make_model([make_node("Relu", ["x"], ["y"])], {"x": np.float32([0])}), name)
    (tmp_path / "program.py").write_text(PROGRAM)


def python(*arguments, options=(), **environment):
    command = [*EXEC, *options, "--", sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=300)


def test_a_program_and_its_children_run_the_chosen_models_on_the_device():
    done = python("program.py", "spawn", options=["--only", "relu*", "--fallback", "error"])
    assert done.stdout.splitlines() == [
        "parent [0.0, 2.0] device",
        "other [0.0, 2.0] onnxruntime",
        "subprocess [0.0, 2.0] device",
        "spawn [0.0, 2.0] device",
    ], done.stderr
    assert done.stderr.count(onnxcl.devices()[0].name) == 3


if "fork" in multiprocessing.get_all_start_methods():

    def test_a_child_forked_after_opencl_began_uses_onnxruntime_and_says_so():
        done = python("program.py", "fork")
        assert done.stdout.splitlines()[1:] == ["other [0.0, 2.0] device", "fork [0.0, 2.0] onnxruntime"], done.stderr
        assert "'spawn'" in done.stderr and done.stderr.count(onnxcl.devices()[0].name) == 1


def test_a_program_without_onnxruntime_notices_nothing(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "sitecustomize.py").write_text("OWNER = 'user'")
    code = (
        "import sys, sitecustomize as s; print(s.OWNER, *sys.argv[1:], *{'onnxcl', 'onnxruntime'} & set(sys.modules))"
    )
    done = python("-c", code, "--debug", "-h", "--", PYTHONPATH=str(tmp_path / "mine"))
    assert (done.stdout, done.stderr) == ("user --debug -h --\n", "")


def test_the_exit_status_is_the_programs():
    assert python("-c", "raise SystemExit(37)").returncode == 37
    assert wait_for([sys.executable, "-c", "raise SystemExit(37)"], dict(os.environ)) == 37


if os.name == "posix":

    def test_a_signal_reaches_the_program():
        code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)"
        with subprocess.Popen([*EXEC, sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            child.send_signal(signal.SIGTERM)
            assert child.wait() == 9


def test_a_script_without_its_interpreter_gets_advice():
    done = subprocess.run([*EXEC, "--", "missing.py"], capture_output=True, text=True)
    assert done.returncode == 2 and "onnxcl exec -- python missing.py" in done.stderr

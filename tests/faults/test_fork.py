import json
import os
import subprocess
import sys

import onnx
import pytest

from tests.training.small_models import classifier

FORK_BEHIND_QUEUED_WORK = """
import os, signal, sys
import numpy as np
import onnxcl

session = onnxcl.InferenceSession(sys.argv[1])
feeds = [{"x": onnxcl.to_device(np.ones((200_000 + more, 4), np.float32))} for more in range(4)]
for feed in feeds:
    session.run(None, feed)
results = [session.execute(feed) for feed in feeds * 10]
if not (child := os.fork()):
    signal.alarm(10)
    sys.exit()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""

if hasattr(os, "fork"):

    def test_a_child_that_is_forked_while_sizes_wait_in_the_queue_exits(tmp_path):
        onnx.save(classifier(), tmp_path / "model.onnx")
        command = [sys.executable, "-c", FORK_BEHIND_QUEUED_WORK, tmp_path / "model.onnx"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr

    @pytest.mark.parametrize("device", [None, pytest.param("pocl", marks=pytest.mark.slow)])
    def test_every_entry_point_refuses_a_forked_child_which_then_exits_cleanly(device, monkeypatch, tmp_path):
        if device:
            monkeypatch.setenv("ONNXCL_DEVICE", device)
        onnx.save(classifier(), tmp_path / "model.onnx")
        done = subprocess.run([sys.executable, "-m", "tests.faults.forking", tmp_path], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert {name: said for name, said in json.loads(done.stdout).items() if "'spawn'" not in said} == {}

"""What needs no cluster, and the launch of `ray_cluster.py`, in which Ray can reach nothing but loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from tests.support import assert_close, make_model, run_onnxruntime
from tests.training.small_models import classifier, points

# A new namespace has its loopback down. These are Linux's SIOCSIFFLAGS, and IFF_UP.
RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def isolated_python():
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        command = ["unshare", flags, sys.executable, "-c", RAISE_LOOPBACK]
        if subprocess.run([*command, "-c", ""], capture_output=True).returncode == 0:
            return command
    return [sys.executable]


@pytest.mark.slow
def test_a_local_cluster_predicts_trains_and_outlives_its_workers(tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # with it, Ray does not ask which cloud it is in
    quiet = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    quiet["RAY_worker_niceness"] = "0"  # by default they yield to everything else, and starve on a busy machine
    cases = Path(__file__).with_name("ray_cluster.py")
    command = [*isolated_python(), "-m", "pytest", str(cases), "-v", "--tb=short", "--durations=5"]
    assert subprocess.run(command, env=os.environ | quiet, cwd=cases.parents[2]).returncode == 0


def test_the_predictor_converts_its_columns_and_passes_the_others_through():
    x, _ = points(5)
    predictor = onnxcl.RayPredictor(classifier(), columns={"x": "features", "y": "scores"}, fallback="error")
    result = predictor({"id": np.arange(5), "features": x.astype(np.float64)})
    assert list(result) == ["id", "scores"]
    assert_close([result["id"], result["scores"]], [np.arange(5), *run_onnxruntime(classifier(), {"x": x})])


@pytest.mark.parametrize(
    ("operator", "batch", "message"),
    [
        ("Neg", {"other": np.ones(2)}, "no column 'x'"),
        ("Neg", {"x": np.array([1.5, 2])}, "int32, cannot hold"),
        ("Neg", {"x": np.array([2**40])}, "int32, cannot hold"),
        ("Neg", {"x": np.array([np.ones(1), np.ones(2)], object)}, "rows of 2 shapes"),
        ("Neg", {"x": np.ones(2), "y": np.ones(2)}, "overwrite the column 'y'"),
        ("ReduceSum", {"x": np.ones(2)}, "batch of 2 rows"),
    ],
)
def test_the_predictor_refuses_what_would_lose_or_change_data(operator, batch, message):
    model = make_model([make_node(operator, ["x"], ["y"])], {"x": np.ones(1, np.int32)})
    with pytest.raises(onnxcl.InputError, match=message):
        onnxcl.RayPredictor(model, fallback="error")(batch)

"""What holds only on AArch64. `make test-arm` names this file; the default suite does not collect it."""

import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from onnxcl.compiler import compile_graph
from onnxcl.models.demo import load_images
from onnxcl.plan.target import Options
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxruntime


@pytest.fixture
def target():
    return open_context(choose_device()).target(Options())


def test_the_device_has_thirty_two_registers_of_four_floats(target):
    assert platform.machine() == "aarch64"
    assert (target.backend, target.lanes, target.registers) == ("cpu", 4, 32)


def test_a_product_keeps_its_tile_in_neon_registers(target):
    rng = np.random.default_rng(0)
    feed, weights = {"x": rng.standard_normal((96, 64), np.float32)}, {"w": rng.standard_normal((64, 192), np.float32)}
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], feed, constants=weights)
    plan = compile_graph(lower_whole(model, feed), target)
    (launch,) = plan.launches
    _, tile = launch.tiling
    vectors = tile.columns // 4
    assert 16 < tile.rows * vectors <= 32 - vectors - 1  # more sums than SSE could hold, and room for the operands
    assert plan.kernels[launch.kernel].count("multiply_add4(") == tile.rows * vectors
    assert_close(open_session(model).run(None, feed), run_onnxruntime(model, feed))


def test_listing_the_devices_draws_no_complaint_from_the_driver():
    done = subprocess.run([sys.executable, "-m", "onnxcl", "devices"], capture_output=True, text=True, check=True)
    assert "Portable Computing Language" in done.stdout
    assert done.stderr == ""


def test_the_demo_network_agrees_on_real_images():
    model = onnx.load(Path(__file__).parents[2] / "build/arm/demo.onnx")  # which `make test-arm` exports
    images, labels = load_images()
    (scores,) = open_session(model).run(None, {"image": images})
    assert_close([scores], run_onnxruntime(model, {"image": images}))
    assert (scores.argmax(axis=1) == labels).mean() >= 0.8

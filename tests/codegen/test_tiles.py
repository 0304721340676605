"""Every tile, on a padded and strided convolution whose sizes it does not divide."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.codegen.tile_rules import rank_tiles
from onnxcl.compiler import compile_graph
from onnxcl.plan.target import Options
from onnxcl.runtime.device import choose_device, link
from onnxcl.runtime.executable import Executable, Weights
from onnxcl.runtime.probe import with_tensor_cores
from tests.support import lower_whole, make_model, run_onnxruntime


def check_tiles(device, options, chosen=slice(None), channels=40, features=70, **limits):
    """Small whole numbers are exact in every precision, so any difference is a fault in the indexing."""
    random = np.random.default_rng(0)
    feed = {"x": random.integers(-4, 5, (2, channels, 17, 9)).astype(np.float32)}
    weights = {"w": random.integers(-4, 5, (features, channels, 3, 2)).astype(np.float32)}
    nodes = [make_node("Conv", ["x", "w"], ["c"], pads=[1, 0, 1, 1], strides=[2, 1]), make_node("Relu", ["c"], ["y"])]
    model = make_model(nodes, feed, constants=weights)
    graph, (expected,) = lower_whole(model, feed), run_onnxruntime(model, feed)
    connection = link(choose_device(device))
    target = replace(with_tensor_cores(connection, connection.target(options)), **limits)
    (problem,) = [launch.tiling[0] for launch in compile_graph(graph, target).launches if launch.tiling]
    tiles = rank_tiles(problem, target)[chosen]
    assert tiles
    for tile in tiles:
        plan = compile_graph(graph, replace(target, tuned={problem: tile}))
        assert (problem, tile) in [launch.tiling for launch in plan.launches]
        executable = Executable(plan, connection, None, Weights(), str)
        np.testing.assert_array_equal(executable.run(executable.frame({}), feed)["y"], expected, str(tile))


@pytest.mark.parametrize(("lanes", "registers"), [(16, 32), (8, 16), (4, 32)], ids=["avx512", "avx2", "neon"])
def test_the_best_cpu_tile_is_exact_at_each_vector_width(lanes, registers):
    check_tiles("cpu", Options(skeleton="cpu"), slice(1), lanes=lanes, registers=registers)


def test_a_sample_of_gpu_tiles_is_exact_on_pocl():
    check_tiles("pocl", Options(skeleton="gpu"), slice(None, None, 6))


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_the_tensor_core_layout_is_exact_on_pocl(precision):
    check_tiles("pocl", Options(precision, skeleton="gpu", units=frozenset({"twin"})), slice(None, None, 8))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_every_gpu_tile_is_exact_on_the_best_device(precision, part):
    check_tiles(None, Options(precision, skeleton="gpu"), slice(part, None, 4))

"""Every tile, on a padded and strided convolution whose sizes it does not divide."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx.helper import make_node

from onnxcl.codegen.tile_rules import rank_tiles
from onnxcl.compiler import compile_graph
from onnxcl.engine.probe import with_features, with_matrix_units
from onnxcl.graph.graph import Graph
from onnxcl.graph.halves import rounded
from onnxcl.graph.primitives import Input
from onnxcl.graph.tensor import Tensor
from onnxcl.plan.target import Options
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.weights import Weights
from onnxcl.targets import families
from tests.support import lower_whole, make_model, run_onnxruntime

INSTRUCTIONS = [row.name for family in families() for row in family.instructions]


def check_tiles(device, options, chosen=slice(None), channels=40, features=70, operands=None, **limits):
    """Small whole numbers are exact in every precision, so any difference is a fault in the indexing."""
    random = np.random.default_rng(0)
    feed = {"x": random.integers(-4, 5, (2, channels, 17, 9)).astype(np.float32)}
    weights = {"w": random.integers(-4, 5, (features, channels, 3, 2)).astype(np.float32)}
    nodes = [make_node("Conv", ["x", "w"], ["c"], pads=[1, 0, 1, 1], strides=[2, 1]), make_node("Relu", ["c"], ["y"])]
    model = make_model(nodes, feed, constants=weights)
    (expected,) = run_onnxruntime(model, feed)
    problem = check_each(lower_whole(model, feed), feed, expected, device, options, chosen, limits)
    assert operands in (None, problem.operands)


def check_transposed_tiles(device, options, chosen=slice(None), batch=5, half=None):
    """The gradient of such a convolution's weights, whose sum over 81 places an image no step divides."""
    random = np.random.default_rng(0)
    feed = {"x": random.integers(-4, 5, (batch, 17, 9, 12)), "g": random.integers(-4, 5, (batch, 9, 9, 36))}
    feed = {name: x.astype(np.float32) for name, x in feed.items()}
    windows = sliding_window_view(np.pad(feed["x"], [(0, 0), (1, 1), (0, 1), (0, 0)]), (3, 2), (1, 2))[:, ::2]
    x, g = (-Tensor.make(Input(name, x.shape, x.dtype)) for name, x in feed.items())  # inputs are not narrowed
    x, g = (rounded(side, half) if half else side for side in (x, g))
    left = x.pad(1, 1, 1).pad(2, 0, 1).windows((3, 2), (2, 1), (1, 1)).reshape((batch * 81, 72)).move_axis(0, 1)
    expected = np.einsum("nhwcij,nhwf->ijcf", windows, feed["g"]).reshape(72, 36)
    problem = check_each(Graph({"y": left @ g.reshape((batch * 81, 36))}), feed, expected, device, options, chosen, {})
    assert problem.transposed and problem.operands == (half or options.precision)


def check_each(graph, feed, expected, device, options, chosen, limits):
    connection = open_context(choose_device(device))
    target = with_features(connection, connection.target(replace(options, relays=False)))
    target = replace(with_matrix_units(connection, target), **limits)
    (problem,) = [launch.tiling[0] for launch in compile_graph(graph, target).launches if launch.tiling]
    tiles = rank_tiles(problem, target)
    tiles = tiles[chosen] if isinstance(chosen, slice) else chosen(tiles)
    assert tiles
    for tile in tiles:
        plan = compile_graph(graph, replace(target, tuned={problem: tile}))
        assert (problem, tile) in [launch.tiling for launch in plan.launches]
        executable = Executable(plan, connection, None, Weights(), str)
        np.testing.assert_array_equal(executable.run(executable.frame({}), feed)["y"], expected, str(tile))
        if tile.split_k > 1:  # the first run must have left the counters at zero
            flipped = feed | {"x": feed["x"][::-1].copy()}
            executable.run(executable.frame({}), flipped)
            np.testing.assert_array_equal(executable.run(executable.frame({}), feed)["y"], expected, str(tile))
    return problem


def of(unit, step=1):
    return lambda tiles: [tile for tile in tiles if tile.unit == unit][::step]


def whole_and_shared(tiles):
    return [next(tile for tile in tiles if tile.split_k == 1), next(tile for tile in tiles if tile.split_k > 1)]


@pytest.mark.parametrize(("lanes", "registers"), [(16, 32), (8, 16), (4, 32)], ids=["avx512", "avx2", "neon"])
def test_the_best_cpu_tile_is_exact_at_each_vector_width(lanes, registers):
    check_tiles("cpu", Options(backend="cpu"), slice(1), lanes=lanes, registers=registers)


def test_a_sample_of_gpu_tiles_is_exact_on_pocl():
    check_tiles("pocl", Options(backend="gpu"), slice(None, None, 6))


def test_the_ways_around_other_compilers_faults_change_no_result():
    quirks = {"sinks_products": True, "obeys_unroll": False, "has_lean_library": False}
    check_tiles("pocl", Options(backend="gpu"), whole_and_shared, **quirks)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_the_tensor_core_layout_is_exact_on_pocl(precision):
    check_tiles("pocl", Options(precision, backend="gpu", units=frozenset({"emulated"})), lambda x: x[:: len(x) // 3])


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("device", ["pocl", pytest.param(None, marks=pytest.mark.slow)])
def test_steps_that_each_lie_within_one_tap_are_exact(device, precision):
    options = Options(precision, backend="gpu", units=frozenset({"emulated"}) if device else None)
    check_tiles(device, options, slice(1) if device else slice(None, None, 23), channels=128)


def test_work_groups_that_share_a_tile_add_up_exactly_on_pocl():
    check_tiles("pocl", Options("tf32", backend="gpu", units=frozenset({"emulated"})), whole_and_shared, cores=64)


def test_tensor_cores_read_transposed_sides_exactly_on_pocl():
    check_transposed_tiles("pocl", Options("tf32", backend="gpu", units=frozenset({"emulated"})), slice(1))


@pytest.mark.slow
@pytest.mark.parametrize("part", range(12))
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_every_gpu_tile_is_exact_on_the_best_device(precision, part):
    check_tiles(None, Options(precision, backend="gpu"), slice(part, None, 12))


@pytest.mark.slow
def test_every_transposed_tile_is_exact_on_the_best_device():
    check_transposed_tiles(None, Options(backend="gpu"))
    units = with_matrix_units(device := open_context(choose_device()), device.target(Options(backend="gpu"))).units
    check_transposed_tiles(None, Options("tf32", backend="gpu", units=None if units else frozenset({"emulated"})))

"""Independent kernels that share a launch."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.compiler import compile_graph
from onnxcl.compiler.sink_permutes import sink_permutes
from onnxcl.engine.probe import with_matrix_units
from onnxcl.gradients import gradients
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import building
from onnxcl.plan.target import Options
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.weights import Weights
from onnxcl.targets import units_named
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxruntime
from tests.training.small_models import classifier, points

RANDOM = np.random.default_rng(0)


def branches(width=64):
    """Three products, two of them one kernel; softmaxes, with barriers; and a gather, which can fail."""
    shapes = {"w0": (width, width), "w1": (width, width), "w2": (width, width), "table": (9, 5)}
    nodes = [make_node("MatMul", ["x", f"w{n}"], [f"p{n}"]) for n in range(3)]
    nodes += [make_node("Softmax", [f"p{n}"], [f"s{n}"], axis=n) for n in range(2)]
    nodes += [make_node("Tanh", ["p2"], ["t"]), make_node("Gather", ["table", "i"], ["g"])]
    constants = {name: RANDOM.standard_normal(shape, np.float32) / 8 for name, shape in shapes.items()}
    return make_model(nodes, feed_of(2, width), ["s0", "s1", "t", "g"], constants)


def feed_of(rows, width=64):
    return {"x": RANDOM.standard_normal((rows, width), np.float32), "i": RANDOM.integers(0, 9, rows)}


def test_bundles_give_the_same_results_in_fewer_launches_as_sizes_change():
    model = branches()
    apart, bundled = (open_session(model, backend="gpu", relays=False, bundles=x) for x in (False, True))
    for feed in map(feed_of, (70, 90, 130)):
        for session in (apart, bundled):
            assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        assert bundled.stats().launches <= apart.stats().launches - 3
    with pytest.raises(onnxcl.InputError, match="out of range"):
        bundled.run(None, feed | {"i": np.full(130, 9)})
    assert_close(bundled.run(None, feed), run_onnxruntime(model, feed))


def test_kernels_with_barriers_stay_alone_where_the_driver_is_not_known_to_build_them():
    model, feed = branches(), feed_of(70)
    launches = {
        x: open_session(model, device="pocl", backend="gpu", bundles=x).explain(feed).launches for x in (False, None)
    }
    assert launches[None] == launches[False]


def test_a_step_that_reads_another_stays_behind_it():
    feed = {"x0": RANDOM.standard_normal((40, 24), np.float32)}
    model = make_model([make_node("Softmax", [f"x{n}"], [f"x{n + 1}"], axis=n % 2) for n in range(4)], feed, ["x4"])
    session = open_session(model, backend="gpu", relays=False, bundles=True)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats().launches == 4


def test_bundles_change_no_bit_of_what_is_learnt():
    options, weights = Options(backend="gpu", relays=False), []
    for bundles in (False, True):
        own = replace(options, bundles=bundles)
        trainer = onnxcl.Trainer(classifier(), loss="cross_entropy", optimizer=onnxcl.Adam(0.01), _options=own)
        for seed in range(3):
            trainer.step(*points(seed=seed))
        weights.append(trainer.weights().values())
    assert_close(*weights, 0)


def slopes_of_convolutions(order):
    """Gradients of three layers' weights, of widths that want different tiles. Small integers are exact in tf32."""
    widths, random = (32, 64, 36, 128), np.random.default_rng(0)
    feed = {"x": random.integers(-1, 2, (4, 8, 8, 32))}
    feed |= {f"w{n}": random.random((widths[n + 1], widths[n], 3, 3)) < 0.004 for n in range(3)}
    feed = {name: x.astype(np.float32) for name, x in feed.items()}
    nodes = [make_node("Transpose", ["x"], ["x0"], perm=[0, 3, 1, 2])]
    for n in range(3):
        nodes.append(make_node("Relu", [f"x{n}"], [f"r{n}"]))
        nodes.append(make_node("Conv", [f"r{n}", f"w{n}"], [f"x{n + 1}"], pads=[1] * 4))
    nodes.append(make_node("Relu", ["x3"], ["r3"]))
    graph = lower_whole(make_model([*nodes, make_node("ReduceSum", ["r3"], ["y"], keepdims=0)], feed), feed)
    graph = sink_permutes(graph)
    with building():
        slopes = gradients(graph.outputs["y"], [graph.inputs[f"w{n}"] for n in order])
    return Graph({f"g{n}": slope for n, slope in zip(order, slopes, strict=True)}), feed


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
@pytest.mark.parametrize("device", ["pocl", pytest.param(None, marks=pytest.mark.slow)])
def test_gradients_of_weights_on_tensor_cores_share_one_launch_in_whichever_order_they_are_wanted(device, order):
    graph, feed = slopes_of_convolutions(order)
    connection = open_context(choose_device(device))
    options = Options("tf32", winograd=False, backend="gpu", relays=False, bundles=True)
    target = with_matrix_units(connection, connection.target(options))
    plan = compile_graph(graph, target if target.units else target.with_units(units_named(frozenset({"emulated"}))))
    work = sum(2 * 4 * 8 * 8 * feed[f"w{n}"].size for n in order)
    assert [launch.kernel[:6] for launch in plan.launches if launch.flops >= work] == ["bundle"]
    executable, expected = Executable(plan, connection, None, Weights(), str), graph.evaluate(feed)
    for name, slope in executable.run(executable.frame({}), feed).items():
        assert slope.any()
        np.testing.assert_array_equal(slope, expected[name])

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.compiler import compile_graph
from onnxcl.compiler.fold_scales import fold_scales
from onnxcl.compiler.lay_out import lay_out
from onnxcl.compiler.sink_permutes import sink_permutes
from onnxcl.engine.feeds import random_feed
from onnxcl.graph.dims import recording
from onnxcl.graph.primitives import Map
from onnxcl.graph.views import Permute
from onnxcl.models import load_network
from onnxcl.plan.target import Options
from onnxcl.runtime.plan_memory import plan_memory
from tests.random_graphs import RandomGraph
from tests.support import assert_close, lower_whole, make_model, run_onnxcl, run_onnxruntime
from tests.targets.devices import described_target

AVX512 = described_target("avx512")
AVX2 = described_target("avx2", cores=8, registers=16)
NEON = described_target("avx2", cores=64, lanes=4, registers=32)
GPU = described_target("unknown gpu", cores=132, local_bytes=32768)
PASSES = {
    "sink_permutes": sink_permutes,
    "fold_scales": lambda graph: fold_scales(sink_permutes(graph)),
    "lay_out for AVX2": lambda graph: lay_out(graph, AVX2),
    "lay_out for NEON": lambda graph: lay_out(graph, NEON),
    "lay_out for a GPU": lambda graph: lay_out(graph, GPU),
}


@pytest.mark.parametrize("seed", range(40))
def test_each_pass_keeps_what_the_numpy_rules_compute(seed):
    sample = RandomGraph(seed, steps=14)
    feed = sample.feed(sample.shape[0])
    graph = lower_whole(sample.model, feed)
    expected = list(graph.evaluate(feed).values())
    assert_close(expected, run_onnxruntime(sample.model, feed), 1e-4)
    for rewrite in PASSES.values():
        assert_close(rewrite(graph).evaluate(feed).values(), expected, 1e-4)


@pytest.fixture(scope="module")
def resnet50():
    model = load_network("resnet50")
    return lower_whole(model, random_feed(model.graph.input))


def test_a_keras_export_keeps_no_permute_and_no_batch_norm(resnet50):
    nodes = fold_scales(sink_permutes(resnet50)).nodes
    assert not [node for node in nodes if isinstance(node.op, Permute) or node.op == Map("mul")]


@pytest.mark.parametrize("target", [AVX512, GPU], ids=["cpu", "gpu"])
def test_resnet50_takes_few_launches_and_little_memory_with_direct_convolutions(resnet50, target):
    plan = compile_graph(resnet50, replace(target, options=Options(winograd=False)))
    _, arenas = plan_memory(plan.scratch, [tensor.size for tensor in plan.scratch], 2**30)
    assert len(plan.launches) <= 65
    assert sum(arenas) <= 10e6


@pytest.mark.parametrize("op_type", ["Softmax", "LayerNormalization"])
def test_a_normalisation_is_one_kernel(op_type):
    feed = {"x": np.ones((5, 40), np.float32)}
    inputs = ["x", "scale"][: 1 + (op_type != "Softmax")]
    model = make_model([make_node(op_type, inputs, ["y"])], feed, constants={"scale": np.ones(40, np.float32)})
    assert len(compile_graph(lower_whole(model, feed), AVX512).launches) == 1


def test_an_infinite_scale_is_not_folded_into_the_weights():
    feed = {"x": np.array([[1, 2]], np.float32)}
    constants = {"w": np.array([[3] * 4, [-1] * 4], np.float32), "s": np.float32("inf")}
    nodes = [make_node("MatMul", ["x", "w"], ["p"]), make_node("Mul", ["p", "s"], ["y"])]
    assert run_onnxcl(make_model(nodes, feed, constants=constants), feed)[0].tolist() == [[np.inf] * 4]


def chain(length, op_types):
    names = ["x", *(f"v{i}" for i in range(length - 1)), "y"]
    return [make_node(op_types[i % len(op_types)], names[i : i + 1], [names[i + 1]]) for i in range(length)]


def test_a_chain_of_20000_nodes_compiles_and_runs():
    feed = {"x": np.linspace(-3, 3, 35, dtype=np.float32).reshape(5, 7)}
    model = make_model(chain(20_000, ["Neg", "Abs", "Transpose", "Neg"]), feed)
    assert_close(run_onnxcl(model, feed), [-np.abs(feed["x"])])


def test_a_long_chain_of_views_compiles_and_runs():
    feed = {"x": np.arange(30, dtype=np.float32).reshape(5, 6)}
    nodes, expected = [], feed["x"]
    for i in range(40):
        nodes.append(make_node("Transpose", [f"r{i - 1}" if i else "x"], [f"t{i}"]))
        nodes.append(make_node("Reshape", [f"t{i}", "shape"], [f"r{i}"]))
        expected = expected.T.reshape(5, 6)
    assert_close(run_onnxcl(make_model(nodes, feed, ["r39"], {"shape": [5, 6]}), feed), [expected])


@pytest.mark.parametrize("op_type", ["Sum", "Concat"])
def test_no_kernel_takes_more_arguments_than_a_modest_device_allows(op_type):
    feed = {f"x{i}": np.full((3, 4), i, np.float32) for i in range(300)}
    model = make_model([make_node(op_type, list(feed), ["y"], **({"axis": 1} if op_type == "Concat" else {}))], feed)
    with recording():
        plan = compile_graph(lower_whole(model, feed), GPU)
    assert max(len(launch.operands) for launch in plan.launches) * 16 <= 1024
    assert_close(run_onnxcl(model, feed), run_onnxruntime(model, feed))


def test_a_scale_that_would_overflow_the_weights_is_not_folded():
    feed = {"x": np.array([[1e-30, 0]], np.float32)}
    constants = {"w": np.full((2, 4), 1e20, np.float32), "s": np.float32(1e20)}
    nodes = [make_node("MatMul", ["x", "w"], ["p"]), make_node("Mul", ["p", "s"], ["y"])]
    assert_close(run_onnxcl(make_model(nodes, feed, constants=constants), feed), [np.full((1, 4), 1e10, np.float32)])


@pytest.mark.parametrize(
    ("shape", "axes"), [((70, 3, 300), [0, 2]), ((2, 130, 140, 3), [1, 2]), ((9000, 2, 5), [0, 2])]
)
def test_a_long_reduction_in_steps_folds_the_same_elements(shape, axes):
    feed = {"x": np.random.default_rng(0).integers(-9, 9, shape)}
    graph = lower_whole(
        make_model([make_node("ReduceSum", ["x", "axes"], ["y"])], feed, constants={"axes": axes}), feed
    )
    assert_close(lay_out(graph, GPU).evaluate(feed).values(), [feed["x"].sum(tuple(axes), keepdims=True)])


@pytest.mark.parametrize(("first", "rest", "expected"), [(np.inf, 0, np.inf), (2.0**125, 2.0**125, 0)])
def test_a_long_sum_of_squared_distances_from_a_given_centre_suits_extreme_values(first, rest, expected):
    feed = {"x": np.float32([first, *[rest] * 32767]), "c": np.float32([rest])}
    nodes = [make_node("Sub", ["x", "c"], ["d"]), make_node("Mul", ["d", "d"], ["s"])]
    (y,) = run_onnxcl(make_model([*nodes, make_node("ReduceSum", ["s"], ["y"])], feed), feed)
    assert y.tolist() == [expected]


@pytest.mark.parametrize(("low", "high", "is_checked"), [(0, 4, False), (0, 5, True), (-1, 4, True)])
def test_a_gather_is_checked_unless_its_indices_are_clipped_into_range(low, high, is_checked):
    feed = {"x": np.ones((5, 8), np.float32), "i": np.array([2, 9])}
    nodes = [make_node("Clip", ["i", "low", "high"], ["j"]), make_node("Gather", ["x", "j"], ["y"])]
    graph = lower_whole(make_model(nodes, feed, constants={"low": low, "high": high}), feed)
    assert bool(compile_graph(graph, GPU).faults) == is_checked

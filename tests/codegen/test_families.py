"""The products without local memory, on sub-groups, in halves and on matrix instructions."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.compiler import compile_graph, winograd
from onnxcl.engine.probe import with_features
from onnxcl.plan.features import Features
from onnxcl.plan.target import Options
from onnxcl.runtime.executable import Executable
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.weights import Weights
from onnxcl.targets import families
from tests.chips.chips import CHIPS
from tests.codegen.test_tiles import INSTRUCTIONS, check_tiles, check_transposed_tiles, of
from tests.random_graphs import RandomGraph
from tests.support import assert_close, lower_whole, make_model, open_session, run_onnxruntime

CLAIMS = choose_device("cpu")._traits.claims
needs_features = pytest.mark.skipif(
    CLAIMS.sub_groups is None or not CLAIMS.has_half, reason="no CPU driver here has sub-groups and halves"
)


def on(*units, precision="fp32"):
    return Options(precision, backend="gpu", winograd=False, units=frozenset(units))


def launched(session, feed):
    return [launch.kernel.rpartition("_")[0] for launch in session.explain(feed).launches]


def test_every_tile_without_local_memory_is_exact():
    check_tiles("cpu", on("direct"), of("direct"))
    check_transposed_tiles("cpu", on("direct"), of("direct", 2))


@needs_features
def test_every_tile_on_sub_groups_is_exact():
    check_tiles("cpu", on("sub_group"), of("sub_group"))


@needs_features
@pytest.mark.parametrize("unit", ["fma", "direct", "sub_group"])
def test_tiles_in_halves_are_exact_on_small_numbers(unit):
    check_tiles("cpu", on(unit, "half", precision="fp16"), of(unit, 2), operands="fp16")


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_the_twin_of_each_matrix_instruction_is_exact(name):
    check_tiles("cpu", on(f"emulated {name}", precision="fp16"), slice(1), operands="fp16")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_every_tile_of_each_twin_is_exact(name, precision):
    check_tiles("cpu", on(f"emulated {name}", precision=precision), operands=precision)
    check_transposed_tiles("cpu", on(f"emulated {name}"), half=precision)


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_the_fragments_of_an_instruction_cover_its_matrices(name):
    (row,) = (row for family in families() for row in family.instructions if row.name == name)
    shapes = {"left": (row.rows, row.depth), "right": (row.columns, row.depth), "sums": (row.rows, row.columns)}
    for side, shape in shapes.items():
        form = getattr(row, side)
        texts = [f"{form.row.format(e)}, {form.column.format(e)}".replace("/", "//") for e in range(form.size)]
        assert {eval(text, {"lane": lane}) for text in texts for lane in range(row.width)} == set(np.ndindex(shape))


@pytest.mark.parametrize("unit", ["direct", pytest.param("sub_group", marks=needs_features)])
@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1]], ids=["across", "along"])
def test_a_right_side_that_is_computed_is_read_where_it_lies(unit, order):
    random = np.random.default_rng(0)
    feed = {name: random.integers(-4, 5, shape).astype("f") for name, shape in (("a", (2, 37, 44)), ("b", (2, 44, 44)))}
    model = make_model([make_node("Transpose", ["b"], ["c"], perm=order), make_node("MatMul", ["a", "c"], ["y"])], feed)
    session = open_session(model, "cpu", backend="gpu", units=frozenset({unit}))
    assert_close(session.run(None, feed), run_onnxruntime(model, feed), 0)
    assert launched(session, feed) == ["direct"]


def dense(x, weights):
    feed = {"x": x.astype(np.float32)}
    return make_model([make_node("MatMul", ["x", "w"], ["y"])], feed, constants={"w": weights.astype("f")}), feed


@needs_features
@pytest.mark.parametrize("unit", ["fma", "direct", "sub_group"])
def test_sums_of_halves_neither_overflow_nor_vanish_nor_drift(unit):
    """Rows that overflow a half in a sum or by themselves, columns of tiny weights, and 4,096 terms of one sign."""
    random = np.random.default_rng(0)
    x, weights = random.uniform(0.5, 1, (9, 4096)), random.uniform(0.5, 1, (4096, 8))
    x *= np.array([1, 1, 1, 1e-3, 1, 1, 1, 3e4, 1e6])[:, None]
    weights *= np.array([1, 1e-6, 1, 100, 1, 1e-4, 1, 1])
    model, feed = dense(x, weights)
    session = open_session(model, "cpu", "fp16", backend="gpu", units=frozenset({unit, "half"}))
    np.testing.assert_allclose(session.run(None, feed)[0], x @ weights, rtol=1e-3)
    context = open_context(choose_device("cpu"))
    target = with_features(context, context.target(on(unit, "half", precision="fp16")))
    assert [launch.arithmetic for launch in compile_graph(lower_whole(model, feed), target).launches] == ["fp16"]


@needs_features
def test_products_of_integers_stay_exact_where_halves_are_allowed():
    random = np.random.default_rng(0)
    feed, weights = {"x": random.integers(0, 256, (8, 64), np.uint8)}, random.integers(0, 256, (64, 8), np.uint8)
    model = make_model([make_node("MatMulInteger", ["x", "w"], ["y"])], feed, constants={"w": weights})
    session = open_session(model, "cpu", "fp16", backend="gpu", units=frozenset({"half"}))
    assert_close(session.run(None, feed), [feed["x"].astype(np.int32) @ weights.astype(np.int32)])


@needs_features
@pytest.mark.parametrize("size", [4, 8, 16, 32])
def test_results_are_right_whichever_size_a_compiler_gives_sub_groups(size):
    """The kernels count on 16, and cannot demand it."""
    context = open_context(choose_device("cpu"))
    target = with_features(context, context.target(on("sub_group")))
    sub_groups = target.features.sub_groups
    target = replace(target, features=target.features._replace(sub_groups=sub_groups._replace(attribute="")))
    random = np.random.default_rng(0)
    model, feed = dense(random.standard_normal((19, 24)), random.standard_normal((24, 72)))
    model.graph.node[0].output[0] = "logits"
    model.graph.node.append(make_node("Softmax", ["logits"], ["y"]))
    plan = compile_graph(lower_whole(model, feed), target)
    assert all("sub_group_" in source for source in plan.kernels.values())
    chosen = f"kernel __attribute__(({sub_groups.attribute.format(size)})) WIDE"
    plan = replace(plan, kernels={name: text.replace("kernel WIDE", chosen) for name, text in plan.kernels.items()})
    executable = Executable(plan, context, None, Weights(), str)
    assert_close([executable.run(executable.frame({}), feed)["y"]], run_onnxruntime(model, feed))


@needs_features
@pytest.mark.parametrize("operator", ["ReduceMax", "ReduceMin", "ReduceSum"])
def test_a_reduction_in_sub_groups_keeps_a_nan(operator):
    x = np.random.default_rng(0).integers(-99, 99, (3, 1000)).astype(np.float32)
    x[1, 500] = np.nan
    model = make_model([make_node(operator, ["x", "axes"], ["y"])], {"x": x}, constants={"axes": [1]})
    session = open_session(model, "cpu", backend="gpu", units=frozenset({"sub_group"}))
    assert_close(session.run(None, {"x": x}), [getattr(x, operator[6:].lower())(1, keepdims=True)], 0)


@pytest.mark.parametrize("chip", ["a740", "gfx1030"])
def test_a_network_compiled_with_another_chip_s_limits_and_quirks_is_right(chip, monkeypatch):
    monkeypatch.setattr(winograd, "choose_size", lambda op, x, weights, *_: 4 if weights[0] == 3 else None)
    random = np.random.default_rng(0)
    feed = {"x": random.standard_normal((1, 16, 10, 9), np.float32)}
    weights = {name: random.standard_normal((16, 16, side, side), np.float32) for name, side in (("w", 3), ("v", 1))}
    nodes = [make_node("Conv", ["x", "w"], ["a"], pads=[1] * 4), make_node("Conv", ["a", "v"], ["y"])]
    model = make_model(nodes, feed, constants=weights)
    target = replace(CHIPS[chip].target("fp16"), features=Features())
    plan = compile_graph(lower_whole(model, feed), target)
    executable = Executable(plan, open_context(choose_device("cpu")), None, Weights(), str)
    assert_close([executable.run(executable.frame({}), feed)["y"]], run_onnxruntime(model, feed), 1e-3)
    assert any(name.startswith("mixing") for name in plan.kernels)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))])
@pytest.mark.parametrize("unit", ["direct", pytest.param("sub_group", marks=needs_features)])
def test_random_graphs_agree_in_floats_and_in_halves(unit, seed):
    graph, precision = RandomGraph(seed), ("fp32", "fp16")[seed % 2]
    session = open_session(graph.model, "cpu", precision, backend="gpu", units=frozenset({unit, "half"}))
    for feed in (graph.feed(2), graph.feed(5)):
        assert_close(session.run(None, feed), run_onnxruntime(graph.model, feed), 1e-4 if precision == "fp32" else 1e-2)


def test_a_float16_model_does_not_overflow_into_a_matrix_instruction_by_default():
    """The squares are beyond a half's range, and the result is not."""
    feed, weights = {"x": np.full((8, 32), 512, np.float16)}, {"w": np.full((32, 8), 2**-10, np.float16)}
    nodes = [make_node("Mul", ["x", "x"], ["square"]), make_node("MatMul", ["square", "w"], ["y"])]
    model = make_model(nodes, feed, constants=weights)
    session = open_session(model, "cpu", backend="gpu", units=frozenset({"emulated wmma"}))
    assert_close(session.run(None, feed), [np.full((8, 8), 8192, np.float16)], 0)

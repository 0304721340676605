"""What a step keeps in memory, on plans for sizes that are never run; and that keeping less changes no result."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl import compiler
from onnxcl.compiler import winograd
from onnxcl.graph.dims import recording
from onnxcl.graph.dtypes import FLOAT32
from onnxcl.graph.graph import Graph
from onnxcl.graph.node import building
from onnxcl.graph.primitives import Input
from onnxcl.graph.tensor import Tensor
from onnxcl.plan.target import Options
from onnxcl.runtime.plan_memory import plan_memory
from onnxcl.training import recompute
from onnxcl.training.state import TrainingState
from tests.support import assert_close, make_model
from tests.targets.devices import described_target
from tests.training.small_models import new_trainer, points, press_control_c
from tests.training.test_mixed_precision import convolutional

LAYERS, CHANNELS = 8, 32


class Compiled(Exception):
    pass


def plan_of(activation, target, precision, monkeypatch, side=128, has_bias=False):
    """Layers of a 1 × 1 convolution and an activation, by default with 2²⁴ elements in each tensor."""
    nodes, weights = [], {}
    for n in range(LAYERS):
        weights[f"w{n}"] = np.random.default_rng(n).standard_normal((CHANNELS, CHANNELS, 1, 1), np.float32)
        biases = {f"b{n}": np.random.default_rng(n).standard_normal(CHANNELS, np.float32)} if has_bias else {}
        weights |= biases
        nodes += [
            make_node("Conv", [f"x{n}", f"w{n}", *biases], [f"c{n}"]),
            make_node(activation, [f"c{n}"], [f"x{n + 1}"]),
        ]
    x = np.zeros((32, CHANNELS, side, side), np.float32)
    model = make_model([*nodes, make_node("GlobalAveragePool", [f"x{LAYERS}"], ["y"])], {"x0": x}, constants=weights)
    real = compiler.compile_graph

    def compile_graph(graph, own, *arguments):
        with_units = target == "h100" and precision != "fp32"
        raise Compiled(real(graph, described_target(target, own.options, with_units), *arguments))

    monkeypatch.setattr(compiler, "compile_graph", compile_graph)
    with pytest.raises(Compiled) as caught:
        trainer = onnxcl.Trainer(model, precision=precision, loss="squared_error", optimizer=onnxcl.Adam())
        trainer.step(x, np.zeros((32, CHANNELS, 1, 1), np.float32))
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("activation", "target", "precision", "most"),
    [
        ("Relu", "avx2", "fp32", LAYERS + 4),
        ("Gelu", "h100", "fp32", 2 * LAYERS + 2),
        ("Gelu", "unknown gpu", "bf16", LAYERS + 1),
    ],
)
def test_a_step_keeps_only_each_layers_operand_and_result(activation, target, precision, most, monkeypatch):
    plan = plan_of(activation, target, precision, monkeypatch)
    _, arenas = plan_memory(plan.scratch, [x.size for x in plan.scratch], 2**40)
    assert sum(arenas) // (4 * 2**24) <= most  # whole tensors of floats
    assert sum(name.rpartition("\0")[2].startswith("w") for name in plan.overwriting) == 3 * LAYERS  # with Adam's slots


@pytest.mark.parametrize(
    "options",
    [
        Options(),
        pytest.param(Options(backend="gpu", bundles=True), marks=pytest.mark.slow),
        pytest.param(Options(backend="gpu", relays=True), marks=pytest.mark.slow),
    ],
    ids=["cpu", "bundles", "relays"],
)
def test_computing_again_and_overwriting_change_no_step(options, monkeypatch):
    def weights():
        model, batch = convolutional()
        setup = {"loss": "cross_entropy", "optimizer": onnxcl.SGD(0.1, momentum=0.9), "seed": 0}
        trainer = onnxcl.Trainer(model, "cpu", **setup, _options=options)
        for _ in range(3):
            trainer.step(*batch)
        return trainer.weights().values()

    monkeypatch.setattr(recompute, "_LARGE", 64)
    sparing = weights()
    monkeypatch.undo()
    monkeypatch.setattr(compiler, "overwrite", lambda *arguments: None)
    assert_close(sparing, weights(), 1e-5)


def test_winograds_gradient_updates_in_place_also_where_it_is_summed_again(monkeypatch):
    """One huge term spoils a whole square, which is then mended from the direct sums."""
    rng, plans, real = np.random.default_rng(0), [], compiler.compile_graph
    x, y, w = (rng.standard_normal(shape, np.float32) for shape in [(4, 32, 18, 18), (4, 32, 16, 16), (32, 32, 3, 3)])
    x[0, 0, 0, 0], w[:, 0, 0, 0] = 1e9, 0
    model = make_model([make_node("Conv", ["x", "w"], ["y"])], {"x": x}, constants={"w": w})
    monkeypatch.setattr(compiler, "compile_graph", lambda *arguments: plans.append(real(*arguments)) or plans[-1])
    monkeypatch.setattr(winograd, "choose_size", lambda *_: 4)
    trainer = onnxcl.Trainer(model, "cpu", loss="squared_error", optimizer=onnxcl.SGD(1.0))
    trainer.step(x, y)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    cotangent = 2 * (np.einsum("nchwij,fcij->nfhw", windows, w) - y) / y.size
    expected = w - np.einsum("nchwij,nfhw->fcij", windows, cotangent)
    np.testing.assert_allclose(trainer.weights()["w"], expected, rtol=1e-3, atol=1e-3)
    assert plans[-1].overwriting
    assert "in_doubt" in "".join(plans[-1].kernels.values())


def test_a_cpu_frees_small_cotangents_as_it_goes(monkeypatch):
    """Each bias's gradient reads one, which it would keep alive if it waited."""
    plan = plan_of("Relu", "avx2", "fp32", monkeypatch, side=8, has_bias=True)
    _, arenas = plan_memory(plan.scratch, [x.size for x in plan.scratch], 2**40)
    assert sum(arenas) // (4 * 32 * CHANNELS * 8 * 8) <= LAYERS + 5


@pytest.mark.parametrize("transposes", ["old", "new"])
def test_a_variable_is_not_overwritten_by_a_product_that_reads_it_transposed(transposes):
    with recording(), building():
        a, b, last = (Tensor.make(Input(name, (32, 32), FLOAT32)) for name in ("a", "b", "last"))
        c, turned = a @ b, (a @ b).permute((1, 0))
        read, kept = (turned, c) if transposes == "old" else (c, turned)
        graph = Graph({"change": last - read, "next": kept})
        plan = compiler.compile_graph(graph, described_target("avx2", Options()), (), {"next": "last"})
    assert not plan.overwriting


def test_control_c_lets_a_step_end(monkeypatch):
    """Half a step would have overwritten some of the optimizer's slots."""
    trainer, train = new_trainer(), TrainingState.train
    monkeypatch.setattr(TrainingState, "train", lambda *arguments: press_control_c() or train(*arguments))
    with pytest.raises(KeyboardInterrupt):
        trainer.step(*points())
    assert trainer.steps == 1

"""What a step keeps in memory, on plans for sizes that are never run; and that keeping less changes no result."""

import numpy as np
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl import compiler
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


def plan_of(activation, target, precision, monkeypatch):
    """Layers of a 1 × 1 convolution and an activation, with 2²⁴ elements in each tensor."""
    nodes, weights = [], {}
    for n in range(LAYERS):
        weights[f"w{n}"] = np.random.default_rng(n).standard_normal((CHANNELS, CHANNELS, 1, 1), np.float32)
        nodes += [make_node("Conv", [f"x{n}", f"w{n}"], [f"c{n}"]), make_node(activation, [f"c{n}"], [f"x{n + 1}"])]
    x = np.zeros((32, CHANNELS, 128, 128), np.float32)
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

"""The training cases at full size, mixed precision, and peak memory."""

import json
import math
from functools import partial

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnxcl
from onnxcl.bench import ours
from onnxcl.bench.catalogue import TRAINING_CASES, members
from onnxcl.bench.contest import contest
from onnxcl.bench.contestant import OURS, PEAK_BYTES, Conditions, Unavailable
from onnxcl.bench.peers.registry import PEERS
from onnxcl.bench.report.text import tables
from onnxcl.bench.results import Case, Entry, Results, parse_results
from onnxcl.bench.suite import precisions_of
from onnxcl.bench.training import stepping
from onnxcl.bench.workload import Workload, load_model, make_workload, tolerance_for
from onnxcl.models.bert import BERT, Sizes, bert, bert_feed
from onnxcl.models.untrained import graph_path, keras_model
from onnxcl.runtime.opencl.device import choose_device
from tests.support import assert_close, make_model, run_onnxruntime

WEIGHT_BYTES = 4 * 1024 * 1000


def on_cpu(precision="fp32"):
    return Conditions(choose_device("cpu"), precision, None)


def one_layer():
    """Its matrix outweighs all else."""
    rng = np.random.default_rng(0)
    image = rng.standard_normal((2, 16, 16, 4), np.float32)
    weights = {"w": rng.standard_normal((1024, 1000), np.float32) / 32, "b": rng.standard_normal(1000, np.float32)}
    nodes = [make_node("Flatten", ["image"], ["flat"]), make_node("Gemm", ["flat", "w", "b"], ["logits"])]
    model, feed = make_model(nodes, {"image": image}, ["logits"], weights), {"image": image, "labels": np.int32([3, 7])}
    return Workload(model, feed, "one-layer", "training", 2, onnxcl.SGD(0.002, momentum=0.9))


def small_bert():
    sizes = Sizes(layers=2, width=48, vocabulary=50, positions=16)
    feed = bert_feed(4, 12, sizes) | {"labels": np.int32([0, 1, 1, 0])}
    return Workload(bert(0, sizes, classes=2), feed, BERT, "training", 4, onnxcl.AdamW(3e-4, weight_decay=30))


def beside_pytorch(workload, precision):
    pytest.importorskip("torch")
    entrants = {OURS: ours.enter, "pytorch": PEERS["pytorch"]}
    ready = {name: partial(enter, workload, on_cpu(precision)) for name, enter in entrants.items()}
    entries = contest(ready, None, tolerance_for(workload, precision), 1e-9)
    assert [entry.status for entry in entries.values()] == ["ok", "ok"], entries
    return entries


@pytest.mark.parametrize(("name", "published"), [("resnet50", 25_557_032), ("mobilenetv2", 3_504_872)])
def test_a_network_has_as_many_parameters_as_torchvision_s_and_pads_evenly(name, published):
    graph = onnx.load(graph_path(name)).graph
    shapes = [x.type.tensor_type.shape.dim for x in graph.input[1:] if "moving" not in x.name]
    assert sum(math.prod(size.dim_value for size in shape) for shape in shapes) == published
    assert all(len(set(a.ints)) == 1 for node in graph.node for a in node.attribute if a.name == "pads")


def test_the_large_cases_are_in_a_group_of_their_own_and_have_every_precision():
    large = {"train:resnet50", "train:mobilenetv2", "train:bert-base"}
    assert {name for name, _ in members(["train:real"], [None])} == large
    assert large.isdisjoint(name for name, _ in members(["train:all", "suite:cpu", "suite:gpu"], [None]))
    assert precisions_of("train:resnet50", ["fp16", "bf16"]) == ["fp16", "bf16"]


def test_another_batch_size_scales_the_rate_of_a_large_case_but_not_of_a_recipe():
    workload = make_workload("train:mobilenetv2", load_model("train:mobilenetv2"), 16)
    assert [x.shape for x in workload.feed.values()] == [(16, 224, 224, 3), (16,)]
    assert workload.optimizer.learning_rate == pytest.approx(0.01 / 4)
    assert TRAINING_CASES["train:vgg16-32"].optimizer_for(16).learning_rate == 0.01


@pytest.mark.parametrize(("losses", "compared"), [([5, 5, 5, 4, 4, 3], [5, 4, 3]), ([5] * 30, [5, 5, 5])])
def test_skipped_steps_are_not_compared_unless_nothing_ever_moves(losses, compared):
    np.testing.assert_array_equal(stepping("x", "abacus", "by hand", iter(losses).__next__, 1).outputs(), [compared])


@pytest.mark.parametrize("peer", [name for name in PEERS if not name.startswith("pytorch")])
def test_a_peer_without_bf16_says_so(peer):
    with pytest.raises(Unavailable, match="not measured in bf16"):
        PEERS[peer](Workload(onnx.ModelProto(), {}), on_cpu("bf16"))


def test_peaks_count_weights_and_state_but_not_what_else_the_device_has_held(capfd):
    held = onnxcl.to_device(np.zeros(2 * WEIGHT_BYTES, np.uint8), choose_device("cpu"))
    onnxcl.to_device(np.zeros(8 * WEIGHT_BYTES, np.uint8), held.device).wait()
    peaks = {name: x.counts[PEAK_BYTES] / WEIGHT_BYTES for name, x in beside_pytorch(one_layer(), "fp32").items()}
    assert 3 < peaks["pytorch"] < 3.1  # the weight, its momentum and its gradient
    assert 2 < peaks[OURS] < 5.1  # which may also have a second buffer for each of the first two
    assert capfd.readouterr().err == ""


def test_peaks_are_stored_and_reported_as_ours_over_the_peer_s():
    peaks = {OURS: {PEAK_BYTES: 30_000_000}, "tensorflow": {}, "pytorch": {PEAK_BYTES: 40_000_000}}
    entries = {name: Entry("ok", counts=counts) for name, counts in peaks.items()}
    stored = Results("", {}, {}, {}, (Case("train:resnet50", 2, "bf16", entries=entries, job="training"),)).to_json()
    assert json.loads(stored)["cases"][0]["memory_ratios"] == {"pytorch": 0.75}
    [table] = tables(parse_results(stored.encode()).cases)
    assert [row[-3:] for row in table.rows] == [["onnxcl MB", "pytorch MB", "memory"], ["30", "40", "0.75"]]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_pytorch_really_rounds_in_mixed_precision_and_agrees_with_us(precision):
    entries = beside_pytorch(one_layer(), precision)
    assert ("GradScaler" in entries["pytorch"].setup) == (precision == "fp16")
    exact, rounded = (PEERS["pytorch"](one_layer(), on_cpu(x))[0].outputs()[0] for x in ("fp32", precision))
    assert 1e-6 < np.abs(rounded / exact - 1).max() < 5e-2


def test_pytorch_starts_again_as_it_must_after_a_graph_s_warm_up():
    torch = pytest.importorskip("torch")
    from onnxcl.bench.peers.torch.trainable import Bert
    from onnxcl.bench.peers.torch.training import TrainingState

    inputs, labels = (workload := small_bert()).training_batch
    network = Bert(workload.model.graph, inputs, torch.device("cpu"))
    assert_close([network().detach().numpy()], run_onnxruntime(workload.model, inputs))
    state = TrainingState(network, torch.tensor(labels).long(), workload.optimizer, "fp32", capturable=False)
    restart, first = state.restarter(), [float(state.step()) for _ in range(3)]
    restart()
    assert [float(state.step()) for _ in range(3)] == pytest.approx(first)
    assert first[2] < 0.9 * first[0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_small_bert_trains_as_in_pytorch(precision):
    assert beside_pytorch(small_bert(), precision)[OURS].error is not None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2"])
def test_a_stored_graph_computes_what_its_keras_model_does(name):
    pytest.importorskip("tensorflow")
    workload = make_workload(f"train:{name}", load_model(f"train:{name}"), 1)
    inputs, _ = workload.training_batch
    logits = keras_model(name, workload.model)(inputs["image"]).numpy()
    assert_close([logits], run_onnxruntime(workload.model, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2", "bert-base"])
def test_a_full_size_network_trains_as_in_pytorch(name):
    workload = make_workload(f"train:{name}", load_model(f"train:{name}"), 2)
    assert beside_pytorch(workload, "fp32")[OURS].error is not None

"""The PyTorch peer computes the same thing as onnxruntime, with the calls that a person would write."""

from collections import Counter

import numpy as np
import pytest
from onnx.helper import make_node

from onnxcl.bench.agreement import relative_error
from onnxcl.bench.contestant import PRECISIONS, Conditions, Unavailable
from onnxcl.bench.peers.registry import PEERS
from onnxcl.bench.workload import Workload, load_model, make_workload
from onnxcl.models.bert import Sizes, bert, bert_feed
from onnxcl.runtime.opencl.device import choose_device
from tests.support import assert_close, make_model, run_onnxruntime

pytestmark = pytest.mark.slow

# What is left once views are set aside, counted from the architectures. An underscore marks a call in place.
CALLS = {
    "resnet50": {"Conv": 53, "Relu_": 49, "Add_": 16, "MaxPool": 1, "ReduceMean": 1, "linear": 1},
    "vgg16": {"Conv": 13, "Relu_": 15, "MaxPool": 5, "linear": 3},
    "mobilenetv2": {"Conv": 52, "Clip_": 35, "Add_": 10, "ReduceMean": 1, "linear": 1},
    "efficientnetb0": {"Conv": 81, "silu_": 49, "Sigmoid": 16, "Mul": 16, "Add_": 9, "ReduceMean": 17, "linear": 1},
    "convnexttiny": {"Conv": 22, "channel_norm": 23, "gelu": 18, "Add": 18, "ReduceMean": 1, "linear": 37},
    "vgg16-32": {"Conv": 13, "Relu_": 13, "MaxPool": 5, "linear": 1},
    "resnet18-32": {"Conv": 20, "Relu_": 17, "Add_": 8, "ReduceMean": 1, "linear": 1},
    "bert-base": {"linear": 48, "attention": 12, "gelu": 12, "LayerNormalization": 25, "Add_": 26, "embedding": 1}
    | {"Cast": 1, "Sub": 1, "Mul": 1},
}


def checked_networks(workload):
    """The network in each style, having been run twice, since a write in place could spoil its inputs."""
    # Not at the top, because the tests that run by default must be collected without PyTorch.
    import torch

    from onnxcl.bench.peers.torch.network import Network, styles
    from onnxcl.bench.peers.torch.program import translate
    from onnxcl.bench.peers.torch.rewrites import optimise

    program, expected = optimise(translate(workload)), run_onnxruntime(workload.model, workload.feed)
    networks = [Network(program, workload.feed, torch.device("cpu"), torch.float32, style) for style in styles(program)]
    for network in networks:
        network()
        assert_close([x.numpy() for x in network()], expected, 2e-5)
    return networks


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def small(nodes, x, outputs=("y",), **constants):
    return Workload(make_model(nodes, {"x": x}, outputs, constants), {"x": x})


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_a_built_in_network_becomes_the_model_that_a_person_would_write(name, batch):
    calls = checked_networks(make_workload(name, load_model(name), batch))[0].calls.values()
    work = (call for call in calls if call.op not in ("Reshape", "Slice", "Transpose", "Unsqueeze"))
    assert Counter(f"{call.op}_" if call.attributes.get("inplace") else call.op for call in work) == CALLS[name]


@pytest.mark.parametrize("strides", [[1, 1], [2, 2], [3, 2]])
@pytest.mark.parametrize("pads", [[0, 0, 1, 1], [1, 1, 2, 2], [2, 0, 0, 3]])
def test_uneven_padding_keeps_the_windows_in_place(pads, strides):
    conv = make_node("Conv", ["x", "w"], ["y"], pads=pads, strides=strides)
    assert len(checked_networks(small([conv], normal(2, 3, 8, 9), w=normal(4, 3, 3, 3)))) == 4


def test_zeros_stay_around_a_pool_of_negative_values():
    nodes = [make_node("Pad", ["x", "pads"], ["p"]), make_node("MaxPool", ["p"], ["y"], kernel_shape=[3, 3])]
    checked_networks(small(nodes, -np.abs(normal(1, 2, 5, 5)), pads=[0, 0, 1, 1] * 2))


def test_a_value_that_is_needed_again_is_not_overwritten():
    nodes = [
        make_node("Conv", ["x", "w"], ["c"]),
        make_node("Transpose", ["c"], ["t"], perm=[0, 1, 3, 2]),
        make_node("Relu", ["t"], ["r"]),
        make_node("Add", ["x", "r"], ["y"]),
        make_node("Mul", ["c", "scale"], ["z"]),
    ]
    checked_networks(small(nodes, normal(1, 3, 3, 3), ("y", "z", "c"), w=normal(3, 3, 1, 1), scale=normal(3, 1, 1)))


def test_a_scale_along_another_axis_is_not_taken_for_a_batch_norm():
    nodes = [make_node("Conv", ["x", "w"], ["c"]), make_node("Mul", ["c", "scale"], ["y"])]
    checked_networks(small(nodes, normal(1, 3, 3, 3), w=normal(3, 3, 1, 1), scale=normal(3)))


def test_an_operator_that_the_translation_lacks_is_named():
    with pytest.raises(Unavailable, match="lacks Sin"):
        checked_networks(small([make_node("Sin", ["x"], ["y"])], normal(3)))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_peer_works_in_the_precision_that_was_asked_for(precision):
    import torch

    sizes = Sizes(layers=2, width=32, heads=4, vocabulary=50, positions=16)
    workload = Workload(bert(sizes=sizes), bert_feed(2, 12, sizes))
    (peer,) = PEERS["pytorch"](workload, Conditions(choose_device("cpu"), precision, 1))
    assert peer.outputs()[0].dtype == (np.float16 if precision == "fp16" else np.float32)
    error = relative_error(peer.outputs(), run_onnxruntime(workload.model, workload.feed))
    assert 1e-3 < error < 5e-2 if precision == "bf16" else error < 1e-2
    assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == (precision != "fp32")

"""The wide suite's networks, made tiny: PyTorch's modules are the reference for their exports, and the other way."""

import importlib.metadata
import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from onnxcl.bench import catalogue
from onnxcl.bench.agreement import relative_error
from onnxcl.bench.contestant import Conditions
from onnxcl.bench.peers.registry import PEERS
from onnxcl.bench.workload import load_model, make_workload
from onnxcl.models.wide.networks import WIDE, Network
from onnxcl.runtime.opencl.device import choose_device
from tests.support import run_onnxruntime

IMAGE = {"image": (3, 64, 64)}
TINY = {
    "yolo": ({"width": 4, "classes": 3}, IMAGE),
    "deeplab": ({"width": 4, "depths": (1, 1, 1, 2)}, IMAGE),
    "edsr": ({"width": 4, "depth": 1}, IMAGE),
    "vit-small": ({"width": 64, "depth": 1, "side": 64}, IMAGE),
    "whisper-encoder": ({"width": 64, "depth": 1, "frames": 20}, {"spectrogram": (80, 20)}),
    "diffusion-unet": ({"widths": (64, 128), "context": 8}, {"latent": (4, 8, 8), "step": (), "text": (3, 8)}),
}
# Prints how often inductor found a graph in its cache, after a run of the command.
COUNTING = """
import atexit, sys, torch
from torch._dynamo.utils import counters
from onnxcl.cli import main
torch.backends.mkldnn.enabled = False  # as on a GPU: it stores no graph that holds weights packed for oneDNN
atexit.register(lambda: print("hits", counters["inductor"]["fxgraph_cache_hit"]))
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def tiny_networks(monkeypatch):
    for name, (sizes, inputs) in TINY.items():
        monkeypatch.setitem(WIDE, name, network := WIDE[name]._replace(sizes=sizes, inputs=inputs))
        monkeypatch.setitem(catalogue.BUILT_INS, name, catalogue.BuiltIn(network.load, network.feed))


def test_a_missing_exporter_is_named(command, monkeypatch):
    def version(name, installed=importlib.metadata.version):
        if name == "torch":
            raise importlib.metadata.PackageNotFoundError(name)
        return installed(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    status, text, _ = command("edsr")
    assert status == 2
    assert "pip install torch" in text


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDE)
def test_the_module_and_its_export_agree_in_every_runtime(command, name):
    status, text, _ = command(f"{name} --batch 3 --peer onnxruntime --peer pytorch --seconds 0.01 --json")
    [case] = json.loads(text)["cases"]
    assert status == 0
    assert {name: entry["error"] < 1e-4 for name, entry in case["entries"].items()} == dict.fromkeys(
        ("onnxcl", "onnxruntime", "pytorch"), True
    )
    assert "another way failed" not in case["entries"]["pytorch"]["setup"]


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDE)
def test_a_module_runs_in_halves_and_without_batch_norm(name):
    import torch

    from onnxcl.bench.peers.torch.modules import Placed, as_list, module_styles

    module, feed = WIDE[name].build(), WIDE[name].feed(1)
    expected = [x.numpy() for x in as_list(module(*map(torch.from_numpy, feed.values())))]
    assert all(0.01 < x.std() < 1000 for x in expected)
    for style in module_styles(module):
        placed = Placed(module, feed, torch.device("cpu"), torch.float16, style)
        outputs = placed()
        assert {x.dtype for x in outputs} == {torch.float16}
        assert relative_error([x.numpy() for x in outputs], expected) < 1e-2
        assert not Counter(map(type, placed.module.modules()))[torch.nn.BatchNorm2d]


@pytest.mark.slow
@pytest.mark.parametrize("name", WIDE)
def test_a_module_is_traced_as_one_graph(name):
    import torch

    from onnxcl.bench.peers.torch.modules import Placed, as_list, module_styles

    module = WIDE[name].build()
    placed = Placed(module, WIDE[name].feed(1), torch.device("cpu"), torch.float32, module_styles(module)[-1])
    traced = torch.compile(placed.module, fullgraph=True, dynamic=False, backend="eager")
    torch.testing.assert_close(as_list(traced(*placed.inputs)), placed())


@pytest.mark.slow
def test_a_network_is_exported_once(monkeypatch):
    first = load_model("edsr")
    monkeypatch.delattr(Network, "_export")
    assert load_model("edsr") == first


@pytest.mark.slow
def test_a_compiled_module_has_its_weights_frozen(monkeypatch):
    from torch._inductor import freezing

    def freeze(*arguments, original=freezing.freeze):
        graph, inputs = original(*arguments)
        left.append(len(inputs))
        return graph, inputs

    left = []
    monkeypatch.setattr(freezing, "freeze", freeze)
    workload = make_workload("edsr", load_model("edsr"), 1)
    [peer] = PEERS["pytorch-compile"](workload, Conditions(choose_device("cpu"), "fp32", None))
    assert relative_error(peer.outputs(), run_onnxruntime(workload.model, workload.feed)) < 1e-5
    assert left == [1]  # one compilation, whose only input is the image


@pytest.mark.slow
def test_a_second_process_finds_the_compiled_graph_on_disk(command, tmp_path):
    line = [sys.executable, "-c", COUNTING, "bench", "tiny.onnx", "--peer", "pytorch-compile", "--seconds", "0.01"]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    runs = [subprocess.run(line, env=environment, capture_output=True, text=True, check=True) for _ in range(2)]
    assert "Against pytorch-compile" in runs[0].stdout
    assert [run.stdout.split()[-1] for run in runs] == ["0", "1"]

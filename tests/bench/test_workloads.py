"""The built-in workloads, the peers that translate them, and start-up."""

import importlib.util
import json
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxcl
from onnxcl.bench.contestant import Conditions
from onnxcl.bench.first_result import peak_bytes
from onnxcl.bench.peers.onnxruntime import expected_outputs
from onnxcl.bench.peers.registry import PEERS
from onnxcl.bench.suite import Settings, run_suite
from onnxcl.bench.workload import Workload
from onnxcl.cli import main
from onnxcl.models import published, sequences
from onnxcl.models.bert import Sizes
from tests.support import assert_close, make_model

SMALL = Sizes(layers=2, width=16, heads=2, vocabulary=11, positions=8)


def decode(feed):
    logits, *cache = expected_outputs(Workload(sequences.decoder_step(SMALL), feed), 1)
    return logits, cache


def test_a_decoder_step_appends_to_its_cache_and_ignores_what_is_masked():
    feed = sequences.decoder_feed(3, 5, SMALL)
    logits, cache = decode(feed)
    assert (logits.shape, cache[3].shape) == ((3, 11), (3, 2, 6, 8))
    np.testing.assert_array_equal(cache[3][:, :, :5], feed["past_values1"])
    feed["past_values0"][:, :, 0] += 1
    np.testing.assert_array_equal(decode(feed)[0], logits)
    feed["past_values0"][:, :, 1] += 1
    assert np.abs(decode(feed)[0] - logits).max() > 0.01


def test_the_cost_of_a_call_has_a_ratio_but_is_in_no_mean():
    *_, results = run_suite(Settings(["one-node"], seconds=1e-9), "cpu")
    assert (list(results.cases[0].ratios), results.summaries) == (["onnxruntime"], [])


def test_a_failed_download_names_the_model_and_the_way_out(monkeypatch):
    def download(repository, name):
        raise ConnectionError

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    with pytest.raises(onnxcl.ModelError, match=r"all-MiniLM-L6-v2 .* Check the network"):
        published.minilm()
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onnxcl.ModelError, match="pip install huggingface_hub"):
        published.minilm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("peer", "precision"), [("openvino", "fp32"), ("jax", "fp32"), ("jax", "fp16"), ("tinygrad", "fp32")]
)
def test_a_peer_computes_a_convolutional_network(peer, precision):
    if importlib.util.find_spec(PEERS[peer].library) is None:
        pytest.skip(f"{peer} is not installed")
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("Transpose", ["x"], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["planes", "w"], ["c"], strides=[2, 1], pads=[0, 1, 1, 0]),
        helper.make_node("Mul", ["c", "scale"], ["m"]),
        helper.make_node("Relu", ["m"], ["r"]),
        helper.make_node("MaxPool", ["r"], ["y"], kernel_shape=[2, 2], strides=[2, 2]),
    ]
    shapes = {"x": (2, 9, 8, 3), "w": (5, 3, 3, 2), "scale": (1, 5, 1, 1)}
    constants = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feed = {"x": constants.pop("x")}
    workload = Workload(make_model(nodes, feed, constants=constants), feed)
    device = next(device for device in onnxcl.devices() if device.kind == "cpu")
    [contestant] = PEERS[peer](workload, Conditions(device, precision, None))
    outputs = [x.astype(np.float32) for x in contestant.outputs()]
    assert_close(outputs, expected_outputs(workload, 1), 1e-2 if precision == "fp16" else 1e-5)
    assert sys.modules.get("openvino_telemetry") is None


@pytest.mark.slow
def test_peak_memory_counts_what_has_been_freed():
    size = peak_bytes() + 10**7
    np.ones(size, np.uint8)
    assert size <= peak_bytes() < 3 * size


@pytest.mark.slow
def test_start_up_is_measured_with_a_cache_of_its_own(tmp_path, monkeypatch, capsys):
    onnx.save(sequences.one_node(), tmp_path / "tiny.onnx")
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(SystemExit) as stop:
        main(["bench", "--startup", str(tmp_path / "tiny.onnx"), "--device", "cpu", "-o", str(tmp_path / "out.json")])
    [startup] = json.loads((tmp_path / "out.json").read_text())["startups"]
    assert (stop.value.code, startup["error"]) == (0, 0)
    assert 0 < startup["idle_driver_bytes"] < startup["cached_peak_bytes"]
    assert "empty cache" in capsys.readouterr().out
    assert not (tmp_path / "cache").exists()

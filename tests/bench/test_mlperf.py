"""Under MLCommons' LoadGen itself."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxcl
from onnxcl.bench.mlperf.scenarios import Demands, first_settings, next_settings
from tests.bench.made_up import tiny_model

pytest.importorskip("mlperf_loadgen", reason="LoadGen has no wheel for Arm Linux")

FASHION = Path("/usr/share/datasets/fashion-mnist")
FIRST_THREE = np.eye(4, 3, dtype=np.float32)


@pytest.fixture
def loadgen(command):
    def run(line):
        status, out, _ = command(f"{line} --device cpu -o runs.json")
        assert "not MLPerf results" in out
        return status, json.loads(Path("runs.json").read_text())["loadgen"]

    return run


@pytest.fixture
def labelled(command):
    """23 samples, of which a model that picks the largest of the first three inputs gets all but 5 right."""
    x = np.random.default_rng(0).random((23, 4))
    y = x[:, :3].argmax(1)
    y[[0, 3, 9, 21, 22]] = (y[[0, 3, 9, 21, 22]] + 1) % 3
    np.savez("data.npz", x_train=x[:2], y_train=y[:2], x_test=x, y_test=y)


def test_loadgen_finds_each_scenario_valid(loadgen):
    # The bound is ten minutes, so that no verdict depends on how busy the machine is.
    status, runs = loadgen("tiny.onnx --mlperf all --batch 3 --seconds 0.001 --latency-ms 600000 --logs logs")
    assert status == 0
    assert [(x["scenario"], x["batch"], x["status"]) for x in runs] == [
        ("SingleStream", 1, "VALID"),
        ("Offline", 3, "VALID"),
        ("Server", 3, "VALID"),
    ]
    assert ["Result is : VALID" in path.read_text() for path in Path("logs").glob("*/*summary.txt")] == [True] * 3


def test_an_invalid_run_says_why(loadgen):
    status, [run] = loadgen("tiny.onnx --mlperf server --seconds 0.001 --latency-ms 0.000001")
    assert (status, run["status"], run["attempts"]) == (2, "INVALID", 1)
    assert "raise --latency-ms" in run["reason"]


@pytest.mark.parametrize(("fixed", "options"), [(None, "--mlperf all --batch 5"), (4, "--mlperf all")])
def test_accuracy_counts_each_sample_once_however_they_are_batched(loadgen, labelled, fixed, options):
    onnx.save(tiny_model(fixed, FIRST_THREE), "picker.onnx")
    status, runs = loadgen(f"picker.onnx --accuracy data.npz {options}")
    assert status == 0
    assert [x["score"] for x in runs] == [{"samples": 23, "correct": 18, "onnxruntime_correct": 18, "differing": 0}] * 3


def test_wrong_outputs_are_not_timed(loadgen, monkeypatch):
    monkeypatch.setattr(onnxcl.InferenceSession, "run", lambda *given: [np.full((1, 3), 1e3, np.float32)])
    status, [run] = loadgen("tiny.onnx --mlperf offline")
    assert (status, run["status"], run["log"]) == (1, "mismatch", {})


@pytest.mark.parametrize("scenario", ["SingleStream", "Offline", "Server"])
def test_a_failure_during_a_test_neither_hangs_nor_crashes_loadgen(scenario, tmp_path):
    from onnxcl.bench.mlperf.loadgen import run_test

    with pytest.raises(ZeroDivisionError):
        run_test(scenario, first_settings(scenario, Demands(0.001), 1e-4, 2), lambda numbers: 1 / 0, 4, 2, tmp_path)


def test_an_invalid_run_is_followed_by_one_that_can_be_valid():
    free, bound = Demands(1), Demands(1, qps=70)
    offline = first_settings("Offline", free, 0.01, 1)
    assert next_settings("Offline", free, offline, {"result_samples_per_second": 400})["offline_expected_qps"] > 400
    server = first_settings("Server", free, 0.01, 1)
    log = {
        "result_min_latency_ns": 1e7,
        "result_query_count": 459,
        "result_overlatency_query_count": 1,
        "result_completed_samples_per_sec": 70,
        "result_perf_constraints_met": True,
        "early_stopping_result": "Would need to run at least 203 more queries",
    }
    longer = next_settings("Server", free, server, log)
    assert longer["server_target_qps"] == server["server_target_qps"]
    assert longer["min_query_count"] >= 459 + 203
    log["result_perf_constraints_met"] = False
    assert next_settings("Server", free, server, log)["server_target_qps"] < 60
    assert next_settings("Server", bound, server, log) is None


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
def test_the_bundled_network_scores_on_fashion_mnist_as_in_keras_and_onnxruntime(loadgen):
    status, [run] = loadgen(f"fashion --accuracy {FASHION} --batch 100")
    correct = 9152  # of the 10,000 test images, as train_demo printed
    assert status == 0
    assert run["score"] == {"samples": 10_000, "correct": correct, "onnxruntime_correct": correct, "differing": 0}

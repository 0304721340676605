"""A file of each version of each format, as the release that brought it wrote it. Add to these, and never edit one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxcl
from onnxcl.bench import results
from onnxcl.bench.matrix import file as matrix
from onnxcl.bench.report.text import report
from onnxcl.engine import tuning
from onnxcl.graph.tiles import Problem, Tile
from onnxcl.storage import container
from onnxcl.training import checkpoint
from onnxcl.training.fit import history
from tests.support import assert_close, open_session
from tests.training.small_models import new_trainer

STORED = Path(__file__).with_name("stored")
VERSIONS = {
    "session": container._VERSION,
    "checkpoint": checkpoint._VERSION,
    "history": history._VERSION,
    "benchmark": results.FORMAT_VERSION,
    "matrix": matrix.VERSION,
    "tuning": tuning._FORMAT["version"],
}
TILES = {
    Problem(1, 64, 128, 9, 32): Tile(6, 16),
    Problem(2, 512, 512, 1, 256, "fp16"): Tile(128, 128, 64, 64, 64, 1, 3, "mma"),
}
HISTORY = onnxcl.History({}, [0, 1], [{"loss": 1.5}, {"loss": np.nan, "val_loss": 0.25}], [2.0, 1.0])


def waves(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32) * 1.7).reshape(shape)


def fitted(epochs, path=None):
    """The checkpoint is what one epoch of this left."""
    trainer = new_trainer()
    if path is None or not path.exists():
        trainer.set_weights({name: waves(*x.shape) / 2 for name, x in trainer.weights().items()})
    logs = trainer.fit(waves(100, 4), np.arange(100) % 3, 50, epochs, verbose=0, shuffle=False, checkpoint=path)
    return trainer, logs


@pytest.mark.parametrize("name", VERSIONS)
def test_every_version_has_its_file(name):
    assert {path.stem for path in STORED.glob(f"{name}-*")} == {f"{name}-{n + 1}" for n in range(VERSIONS[name])}


def test_a_session_of_version_1_runs():
    """It holds y = relu(x @ w) + b, with w as raw data and b as a list of floats, and a plan of its day."""
    w, b = np.arange(1600, dtype=np.float32).reshape(40, 40) % 7 - 3, np.arange(1200, dtype=np.float32).reshape(30, 40)
    session, x = open_session(STORED / "session-1.onnxcl"), waves(30, 40)
    assert_close(session.run(None, {"x": x}), [np.maximum(x @ w, 0) + b])
    assert [port.name for port in session.get_inputs()] == ["x"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_resumes_as_if_the_run_had_never_stopped(tmp_path, version):
    resumed, logs = fitted(3, Path(shutil.copy(STORED / f"checkpoint-{version}.safetensors", tmp_path)))
    straight, expected = fitted(3)
    assert resumed.steps == 6
    assert_close(resumed.weights().values(), straight.weights().values(), 1e-4)
    assert logs.history["loss"] == pytest.approx(expected.history["loss"], 1e-4)


def test_tuning_results_of_version_1_are_read(monkeypatch):
    monkeypatch.setattr(tuning, "_path", lambda device: STORED / "tuning-1.json")
    assert tuning.load_tiles(onnxcl.devices()[0]) == TILES


def test_a_history_keeps_the_fields_of_version_1(tmp_path):
    """Only the users' programs read these."""
    HISTORY.save(path := tmp_path / "history.json")
    assert json.loads((STORED / "history-1.json").read_text()).items() <= json.loads(path.read_text()).items()


def test_benchmark_results_of_version_1_are_read_and_reported():
    """Its times are made up."""
    found = results.read_results(STORED / "benchmark-1.json")
    assert [case.ratios for case in found.cases] == [{"onnxruntime": 2}, {}] and found.cases[1].worth == 4
    assert (found.startups[0].cached_seconds, found.loadgen[0].score.correct) == (0.5, 9)
    assert "tiny" in report(found)


def test_a_matrix_of_version_1_is_read():
    cells = matrix.read_matrix(STORED / "matrix-1.toml")
    assert {(cell.model, cell.batch, cell.off, cell.seconds) for cell in cells} == {
        ("resnet50", 1, (), 2),
        ("resnet50", 8, (), 2),
        ("resnet50", 4, (), 2),
        ("resnet50", 4, ("fusion",), 2),
    }

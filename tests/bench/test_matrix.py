"""The file of a matrix, and its cells in real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import pytest

import onnxcl
from onnxcl.bench.matrix import cell as cell_module
from onnxcl.bench.matrix import run as run_module
from onnxcl.bench.matrix.file import read_matrix
from onnxcl.bench.matrix.run import resume, start
from tests.bench.made_up import WEIGHTS, tiny_model

ROOT = Path(__file__).parents[2]
TINY = 'models = ["tiny.onnx"]\ndevices = ["cpu"]\nseconds = 1e-9\n'


@pytest.fixture
def write(tmp_path):
    onnx.save(tiny_model(), tmp_path / "tiny.onnx")

    def write(text):
        (path := tmp_path / "m.toml").write_bytes(text.encode())
        return path

    return write


def run_program(program, cell, settings):
    exec(program)


def standing_in(monkeypatch, program):
    monkeypatch.setattr(cell_module, "_measure", partial(run_program, program))


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_cells_are_every_combination_once_and_a_part_inherits_from_the_top(write):
    text = """
        precisions = ["fp32", "fp16"]
        batches = 8
        [[part]]
        models = ["lstm", "op:Tile", "lstm"]
        [[part]]
        models = "tiny.onnx"
        precisions = "tf32"
        batches = [1]
        off = ["winograd", ["layout", "fusion"]]
    """
    assert [(x.model, x.batch, x.precision, x.off) for x in read_matrix(write(text))] == [
        ("lstm", 8, "fp32", ()),
        ("lstm", 8, "fp16", ()),
        ("op:Tile", 8, "fp32", ()),
        ("tiny.onnx", 1, "tf32", ()),
        ("tiny.onnx", 1, "tf32", ("winograd",)),
        ("tiny.onnx", 1, "tf32", ("fusion", "layout")),
    ]


def test_the_example_reads_the_same_with_a_bom_and_crlf(write):
    example = ROOT / "examples" / "matrix.toml"
    assert len(cells := read_matrix(example)) == 11
    assert read_matrix(write("\ufeff" + example.read_text().replace("\n", "\r\n"))) == cells


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TINY + "batch = [1]", "the key 'batch' is unknown. Did you mean 'batches'?"),
        (TINY + "timeout = 5", "Did you mean 'time_limit'?"),
        (TINY + "[[part]]\n[[part]]\nPeers = []", "the key 'Peers' of part 2 is unknown. Did you mean 'peers'?"),
        (TINY + "[[parts]]", "Did you mean 'part'?"),
        (TINY + 'off = ["fuse"]', "off has 'fuse'. Did you mean 'fusion'?"),
        (TINY + 'peers = ["torch"]', "peers has 'torch'. Did you mean 'pytorch'?"),
        (TINY + 'precisions = ["FP16"]', "precisions has 'FP16'. Did you mean 'fp16'?"),
        (TINY + "batches = [1, 0]", "batches has 0, but it should be greater than or equal to 1"),
        (TINY + "batches = [true]", "batches has True"),
        (TINY + "batches = []", "batches has an empty list"),
        (TINY + "time_limit = nan", "time_limit has nan"),
        (TINY + "version = 2", "reads version 1"),
        (TINY + "off = [fusion]", "line 4, column 8).\n  off = [fusion]"),
        ('models = ["tinny.onnx"]', "Did you mean 'tiny.onnx'?"),
        ('models = ["resnet5"]', "Did you mean 'resnet50'?"),
        ('models = ["lstm"]\ndevices = ["abacus"]', "devices: No OpenCL device matches 'abacus'"),
        ("", "models is missing"),
    ],
)
def test_a_mistake_is_named_with_its_key(write, text, words):
    with pytest.raises(onnxcl.InputError) as refusal:
        read_matrix(write(text))
    assert words in str(refusal.value)


def test_a_crashed_cell_is_recorded_and_the_rest_go_on(write, command, monkeypatch):
    standing_in(
        monkeypatch, "import os, sys; print('no more room', file=sys.stderr, flush=True); os.kill(os.getpid(), 9)"
    )
    status, out, _ = command(f"--matrix {write(TINY + 'batches = [1, 2]').name} --html m.html")
    document = json.loads(Path("m.results.json").read_text())
    assert (status, document["remaining"], [case["batch"] for case in document["cases"]]) == (2, 0, [1, 2])
    for text in (out, Path("m.html").read_text()):
        assert text.count("was ended by signal 9 (Killed). Its last words: no more room") == 2


def test_a_cell_that_hangs_is_ended_at_its_time_limit(write, monkeypatch):
    standing_in(monkeypatch, "import time; time.sleep(3600)")
    case, _ = cell_module.run_cell(*read_matrix(write(TINY + "time_limit = 0.2")))
    assert case.failure == "Its process passed the time_limit of 0.2 s."


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the cell's process in /proc")
def test_a_killed_run_leaves_no_process_and_resumes(write, command, tmp_path):
    matrix, output = write(TINY + 'off = ["fusion"]'), tmp_path / "r.json"
    line = ["--matrix", str(matrix), "-o", str(output)]
    with subprocess.Popen([sys.executable, "-m", "onnxcl", "bench", *line], cwd=ROOT) as parent:
        try:
            wait_for(lambda: output.exists() or parent.poll() is not None)
            [child] = wait_for(lambda: Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split())
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    wait_for(lambda: not is_running(child))
    before = json.loads(output.read_text())
    assert (before["remaining"], before["ok"]) == (1, False)

    status, _, err = command(" ".join(line))
    after = json.loads(output.read_text())
    assert (status, after["remaining"], after["ok"]) == (0, 0, True)
    assert "Resuming after 1 of 2" in err
    assert after["cases"][0] == before["cases"][0]  # to the last digit of its times
    assert [(x["model"], x["off"], list(x["entries"])) for x in after["cases"]] == [
        ("tiny.onnx", [], ["onnxcl", "onnxruntime"]),
        ("tiny.onnx", ["fusion"], ["onnxcl", "onnxcl.off"]),
    ]


def test_only_the_same_run_on_the_same_machine_is_resumed(write, tmp_path):
    cells, output = read_matrix(write(TINY + "batches = [1, 2]")), tmp_path / "r.json"
    unfinished = replace(start(cells, output), started="yesterday")

    def refusal(stored, cells):
        output.write_text(stored.to_json())
        with pytest.raises(onnxcl.InputError) as refusal:
            start(cells, output)
        assert output.read_text() == stored.to_json()
        return str(refusal.value)

    assert "matrix is another" in refusal(unfinished, cells[:1])
    assert "driver was 0.1" in refusal(replace(unfinished, hardware={**unfinished.hardware, "driver": "0.1"}), cells)
    assert "numpy was 0.1" in refusal(replace(unfinished, versions={"numpy": "0.1"}), cells)
    output.write_text(replace(unfinished, remaining=0).to_json())
    assert start(cells, output).started != "yesterday"
    output.write_text(unfinished.to_json())
    assert start([replace(cell, time_limit=9999) for cell in cells], output).started == "yesterday"
    onnx.save(tiny_model(weights=WEIGHTS + 1), tmp_path / "tiny.onnx")
    assert "file has changed" in refusal(unfinished, cells)


def test_a_run_is_not_resumed_with_other_weights_or_another_version_of_a_peer(write, tmp_path, monkeypatch):
    onnx.save(tiny_model(), tmp_path / "tiny.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    cells, output = read_matrix(write(TINY)), tmp_path / "r.json"
    output.write_text((unfinished := start(cells, output)).to_json())
    (tmp_path / "w.data").write_bytes((WEIGHTS + 1).tobytes())
    with pytest.raises(onnxcl.InputError, match="file has changed"):
        start(cells, output)
    monkeypatch.setattr(run_module, "run_cell", lambda cell: (None, {"torch": "2"}))
    with pytest.raises(onnxcl.InputError, match="torch was 1 and is 2"):
        next(resume(cells, replace(unfinished, versions={"torch": "1"})))


def test_no_result_overwrites_a_model(write, command, tmp_path):
    before = (model := tmp_path / "tiny.onnx").read_bytes()
    for line in (f"{model} -o {model}", f"--matrix {write(TINY)} -o {tmp_path / 'r.json'} --html {model}"):
        status, _, err = command(line)
        assert (status, model.read_bytes()) == (2, before) and "overwritten" in err

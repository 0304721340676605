"""A command imports only what it needs, since every import delays its start."""

import importlib
import inspect
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxcl
from onnxcl.cli import app
from tests.bench.made_up import case, results, timed, tiny_model

# The libraries and rooms that are slow to load.
HEAVY = {
    *("keras", "matplotlib", "numpy", "onnx", "onnxruntime", "pydantic", "pyopencl", "ray", "starlette", "tensorflow"),
    *("torch", "onnxcl.bench", "onnxcl.bridges", "onnxcl.training"),
}
PARSING = {"pydantic"}  # typer validates arguments with it
RUNNING = PARSING | {"numpy", "onnx", "pyopencl"}
CHECKING = RUNNING | {"onnxruntime"}
BENCHMARK = CHECKING | {"onnxcl.bench", "onnxcl.training"}
# A line, its exit status, and what it may load. Those that would convert or serve are stopped by a missing file.
LINES = [
    ("--help", 0, set()),
    ("devices", 0, {"numpy", "pyopencl"}),
    ("devices --json", 0, PARSING | {"numpy", "pyopencl"}),
    ("cache", 0, PARSING | {"numpy"}),
    ("exec -- no-such-program", 2, PARSING),
    ("convert gone.keras -o net.onnx", 2, RUNNING),
    ("compile tiny.onnx", 0, RUNNING),
    ("run tiny.onnx", 0, RUNNING),
    ("generate gone hi", 2, RUNNING - {"onnx"}),
    ("explain tiny.onnx", 0, RUNNING),
    ("profile tiny.onnx", 0, RUNNING),
    ("tune tiny.onnx --seconds 0.001", 0, RUNNING),
    ("check tiny.onnx", 0, CHECKING),
    ("demo --device no-such-device", 2, RUNNING),
    ("serve gone.onnx --port 0", 2, RUNNING | {"onnxcl.bridges", "starlette"}),
    ("train tiny.onnx --data data.npz --epochs 1", 0, RUNNING | {"onnxcl.training", "matplotlib"}),
    ("bench --results results.json", 0, BENCHMARK),
]
PROGRAM = """
import sys
from onnxcl.cli import main
try:
    main()
finally:
    print(*sys.modules)
"""


@pytest.mark.parametrize(("line", "status", "needed"), LINES, ids=[line for line, _, _ in LINES])
def test_a_command_imports_only_what_it_needs(line, status, needed, tmp_path):
    onnx.save(tiny_model(), tmp_path / "tiny.onnx")
    np.savez(tmp_path / "data.npz", x=np.ones((3, 4), np.float32), y=np.arange(3))
    (tmp_path / "results.json").write_text(results(case("net", onnxcl=timed(1))).to_json())
    done = subprocess.run([sys.executable, "-c", PROGRAM, *line.split()], capture_output=True, text=True, cwd=tmp_path)
    loaded = set(done.stdout.splitlines()[-1].split())
    assert done.returncode == status, done.stderr
    assert "typer" in loaded
    assert loaded & HEAVY <= needed


def test_every_command_has_a_line():
    names = {command.name or command.callback.__name__ for command in app.registered_commands}
    assert names <= {line.split()[0] for line, _, _ in LINES}


def test_type_checkers_see_the_names_that_are_loaded_on_first_use():
    imports = re.findall(r"from (onnxcl\S*) import (\w+) as \2", inspect.getsource(onnxcl))
    assert sorted(name for _, name in imports) == onnxcl.__all__
    for module, name in imports:
        assert getattr(onnxcl, name) is getattr(importlib.import_module(module), name)

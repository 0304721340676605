import os
import sys

import numpy as np
import pytest

from onnxcl.runtime.opencl import program
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.opencl.driver import cl

KERNELS = {f"put{n}": f"kernel void put{n}(global int *x) {{ x[{n}] = SQUARE({n}); }}" for n in range(4)}


@pytest.mark.parametrize(
    ("device", "fault", "own_builds"),
    [("cpu", None, 1), ("pocl", None, 1), ("cpu", "no start", 1), ("cpu", "a crash", 2)],
)
def test_a_helper_process_shares_a_build_if_it_can(device, fault, own_builds, monkeypatch, tmp_path):
    home, builds, compile_here = open_context(choose_device(device)), [], program._compile
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1}, raising=False)
    monkeypatch.setattr(program, "_LEAST_PART", 2)
    monkeypatch.setattr(program, "_compile", lambda *arguments: builds.append(1) or compile_here(*arguments))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python") if fault == "no start" else sys.executable)
    monkeypatch.setattr(program, "binary_for", divmod if fault == "a crash" else program.binary_for)
    for from_source in (4, 0):
        built, result = program.build(home, "#define SQUARE(n) n * n", KERNELS), np.full(4, -1, np.int32)
        buffer = home.allocate(result.nbytes, result)
        for name in KERNELS:
            cl.Kernel(built.programs[name], name)(home.queue, (1,), None, buffer)
        cl.enqueue_copy(home.queue, result, buffer)
        assert (result.tolist(), built.from_source, len(builds)) == ([0, 1, 4, 9], from_source, own_builds)


def test_a_helper_builds_kernels_that_are_offered_early_even_if_the_plan_drops_one(monkeypatch, tmp_path):
    home, prelude = open_context(choose_device("cpu")), "#define SQUARE(n) n * n"
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1}, raising=False)
    monkeypatch.setattr(program, "_compile", None)  # so the caller can build nothing
    with program.Builder.shared(home, None) as builder:
        builder.start_helpers()
        assert not list(builder._helpers[0].binaries())  # after which it counts as idle
        for name, source in KERNELS.items():
            builder.offer(prelude, name, source)
        built = program.build(home, prelude, dict(list(KERNELS.items())[1:]))
    assert [cl.Kernel(x, name).function_name for name, x in built.programs.items()] == ["put1", "put2", "put3"]

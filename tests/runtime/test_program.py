import os
import subprocess
import sys

import numpy as np
import pytest

from onnxcl.runtime.opencl import program
from onnxcl.runtime.opencl.device import choose_device, open_context
from onnxcl.runtime.opencl.driver import cl

KERNELS = {f"put{n}": f"kernel void put{n}(global int *x) {{ x[{n}] = SQUARE({n}); }}" for n in range(4)}


@pytest.mark.parametrize(
    ("device", "python", "own_builds"), [("cpu", None, 1), ("pocl", None, 1), ("cpu", "python", 2)]
)
def test_a_helper_process_shares_a_build_if_it_can(device, python, own_builds, monkeypatch, tmp_path):
    home, builds, compile_here = open_context(choose_device(device)), [], program._compile
    monkeypatch.setenv("ONNXCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1}, raising=False)
    monkeypatch.setattr(program, "_LEAST_SHARE", 2)
    monkeypatch.setattr(program, "_compile", lambda *arguments: builds.append(1) or compile_here(*arguments))
    monkeypatch.setattr(sys, "executable", str(tmp_path / python) if python else sys.executable)
    for from_source in (4, 0):
        built, result = program.build(home, "#define SQUARE(n) n * n", KERNELS), np.full(4, -1, np.int32)
        buffer = home.allocate(result.nbytes, result)
        for name in KERNELS:
            cl.Kernel(built.programs[name], name)(home.queue, (1,), None, buffer)
        cl.enqueue_copy(home.queue, result, buffer)
        assert (result.tolist(), built.from_source, len(builds)) == ([0, 1, 4, 9], from_source, own_builds)


@pytest.mark.skipif(os.name != "posix", reason="elsewhere an orphan keeps its parent's id")
def test_a_helper_ends_with_a_caller_that_is_killed():
    """The helper's build is one that never ends."""
    serve = "import threading; from onnxcl.runtime.opencl import helpers, program\n"
    serve += "program.binary_for = lambda: print(flush=True) or threading.Event().wait(); helpers._serve()"
    caller = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], input=b'[]')"
    with subprocess.Popen([sys.executable, "-c", caller, serve], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        process.kill()
        assert process.communicate(timeout=120)[0] == b""  # the pipe closes when the helper ends

"""What `test_soak` measures in bytes, counted in objects, which takes far fewer turns."""

import gc
import linecache
import sys

import numpy as np

import onnxcl.runtime.opencl.program
from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.opencl.driver import cl
from onnxcl.runtime.opencl.program import build
from tests.faults.endurance import sessions


def test_closed_sessions_leave_nothing_behind():
    marks = []
    for number, _ in enumerate(sessions(31)):
        if number in (10, 30):
            gc.collect()
            marks.append((sys.getallocatedblocks(), len(linecache.cache), choose_device().live_bytes))
    assert marks[1][0] - marks[0][0] < 200 and marks[1][1:] == marks[0][1:]


def test_a_model_that_is_opened_again_and_again_loads_its_kernels_once(monkeypatch):
    list(sessions(1))
    gc.collect()
    list(sessions(1))
    gc.collect()
    loads, load = [], onnxcl.runtime.opencl.program._from_binary
    monkeypatch.setattr(
        onnxcl.runtime.opencl.program, "_from_binary", lambda *given: loads.append(given) or load(*given)
    )
    list(sessions(2))
    assert not loads


def test_other_users_of_pyopencl_can_still_call_their_kernels():
    home, data = open_context(choose_device()), np.zeros(1, np.int32)
    program = build(home, "", {"seven": "kernel void seven(global int *y) { *y = 7; }"}).programs["seven"]
    cl.Kernel(program, "seven")(home.queue, (1,), None, buffer := home.allocate(4))
    cl.enqueue_copy(home.queue, data, buffer)
    assert data == 7

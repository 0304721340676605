import numpy as np
import pytest

from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import choose_device
from onnxcl.runtime.opencl.driver import cl
from onnxcl.runtime.opencl.launches import Launches
from onnxcl.runtime.opencl.program import build

APPEND = "kernel void append(global long *x) { x[get_global_id(0)] = x[get_global_id(0)] * 10 + get_global_id(1); }"


def appender():
    device = open_context(choose_device())
    kernel = cl.Kernel(build(device, "", {"append": APPEND}).programs["append"], "append")
    kernel.set_arg(0, buffer := device.allocate(32, np.zeros(4, np.int64)))
    return device.queue, kernel, buffer


def test_every_replay_keeps_the_order_the_sizes_and_the_offsets():
    queue, kernel, buffer = appender()
    launches = Launches(queue, [(kernel, (4 - n, 1), (1, 1), (0, n) if n else None) for n in range(4)])
    for _ in range(3):
        launches.enqueue().wait()
    cl.enqueue_copy(queue, digits := np.empty(4, np.int64), buffer)
    assert digits.tolist() == [12301230123, 12012012, 10101, 0]


def test_a_refused_launch_is_reported_on_every_replay():
    queue, kernel, _buffer = appender()
    launches = Launches(queue, [(kernel, (2**20, 1), (2**20, 1), None), (kernel, (1, 1), (1, 1), None)])
    for _ in range(2):
        with pytest.raises(cl.Error, match="WORK"):
            launches.enqueue()

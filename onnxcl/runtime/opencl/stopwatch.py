"""The time that each launch takes on its device."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from onnxcl.graph.dtypes import Data
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.driver import cl
from onnxcl.runtime.opencl.launches import Launches
from onnxcl.runtime.opencl.program import build

_DAWDLE = "kernel void dawdle(global float *x, int turns) { float y = *x; while (turns--) y = y * y + 0.1f; *x = y; }"
_TURNS = 50_000
_LONGEST = 0.02  # seconds: a desktop's watchdog ends kernels that run for long


def time_launches(device: Context, launches: Launches, repeats: int) -> Data:
    """The median seconds of each, when all run in order.

    A GPU that has caught up with the host counts its wait as part of a kernel. So it is kept busy until all are queued.
    """
    queue = cl.CommandQueue(device.cl_context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def enqueue() -> list[cl.Event]:
        return [cl.enqueue_nd_range_kernel(queue, *launch) for launch in launches]

    rounds = []
    try:
        hold = _holder(device, queue, enqueue) if device.device.kind == "gpu" else lambda: None
        for _ in range(repeats):
            hold()
            rounds.append(enqueue())
    finally:
        queue.finish()  # the kernels share their memory and counters with the device's own queue
    return np.asarray(np.median([list(map(_seconds, events)) for events in rounds], axis=0))


def _holder(device: Context, queue: cl.CommandQueue, enqueue: Callable[[], object]) -> Callable[[], object]:
    """A function that keeps the device busy for a little longer than `enqueue` takes the host."""
    dawdle = cl.Kernel(build(device, "", {"dawdle": _DAWDLE}).programs["dawdle"], "dawdle")
    x = device.allocate(4, np.zeros(1, np.float32))
    sample, start = dawdle(queue, (1,), (1,), x, np.int32(_TURNS)), time.perf_counter()
    enqueue()
    wanted = min(1.5 * (time.perf_counter() - start), _LONGEST)
    return partial(dawdle, queue, (1,), (1,), x, np.int32(min(_TURNS * wanted / max(_seconds(sample), 1e-5), 2**30)))


def _seconds(event: cl.Event) -> float:
    event.wait()
    return (event.profile.end - event.profile.start) * 1e-9

"""The time that each launch takes on its device."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from onnxcl.graph.dtypes import Data
from onnxcl.runtime.opencl.context import Context
from onnxcl.runtime.opencl.driver import cl
from onnxcl.runtime.opencl.launches import Launches
from onnxcl.runtime.opencl.program import build

_SPIN = "kernel void spin(global float *x, int rounds) { float y = *x; while (rounds--) y = y * y + 0.1f; *x = y; }"
_ROUNDS = 50_000
_LONGEST = 0.02  # seconds: a desktop's watchdog ends kernels that run for long


def time_launches(context: Context, launches: Launches, repeats: int) -> Data:
    """The median seconds of each, when all run in order.

    A GPU that has caught up with the host counts its wait as part of a kernel. So it is kept busy until all are queued.
    """
    queue = cl.CommandQueue(context.cl_context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def enqueue() -> list[cl.Event]:
        return [cl.enqueue_nd_range_kernel(queue, *launch) for launch in launches]

    rounds = []
    try:
        hold = _holder(context, queue, enqueue) if context.device.kind == "gpu" else lambda: None
        for _ in range(repeats):
            hold()
            rounds.append(enqueue())
    finally:
        queue.finish()  # the kernels share their memory and counters with the device's own queue
    return np.asarray(np.median([list(map(_seconds, events)) for events in rounds], axis=0))


def _holder(context: Context, queue: cl.CommandQueue, enqueue: Callable[[], object]) -> Callable[[], object]:
    """A function that keeps the device busy for a little longer than `enqueue` takes the host."""
    spin = cl.Kernel(build(context, "", {"spin": _SPIN}).programs["spin"], "spin")
    x = context.allocate(4, np.zeros(1, np.float32))
    sample, start = spin(queue, (1,), (1,), x, np.int32(_ROUNDS)), time.perf_counter()
    enqueue()
    wanted = min(1.5 * (time.perf_counter() - start), _LONGEST)
    return partial(spin, queue, (1,), (1,), x, np.int32(min(_ROUNDS * wanted / max(_seconds(sample), 1e-5), 2**30)))


def _seconds(event: cl.Event) -> float:
    event.wait()
    return (event.profile.end - event.profile.start) * 1e-9

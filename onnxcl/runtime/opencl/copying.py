"""Plain copies from one buffer to another: the most that a kernel which only moves data can hope for."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxcl.runtime.opencl.context import open_context
from onnxcl.runtime.opencl.device import Device
from onnxcl.runtime.opencl.driver import cl, driver_errors
from onnxcl.runtime.opencl.program import build

_WIDTHS = (4, 16)  # words for each work-item
_GRAIN = 256 * 4 * max(_WIDTHS)  # bytes, so that the driver is free to choose large work-groups
_KERNELS = {
    f"copy{n}": f"kernel void copy{n}(global const uint{n} *restrict x, global uint{n} *restrict y) "
    "{ y[get_global_id(0)] = x[get_global_id(0)]; }"
    for n in _WIDTHS
}


def copiers(device: Device, size: int, times: int) -> dict[str, Callable[[], None]]:
    """For each way to copy about `size` bytes, a function that does so `times` times, and then waits."""
    context, size = open_context(device), max(round(size / _GRAIN), 1) * _GRAIN
    source, target = context.allocate(size), context.allocate(size)
    programs = build(context, "", _KERNELS).programs

    def run(enqueue: Callable[[], object]) -> None:
        with driver_errors("copying a buffer"):
            for _ in range(times):
                enqueue()
            context.queue.finish()

    ways: dict[str, Callable[[], object]] = {
        "the driver's copy": partial(cl.enqueue_copy, context.queue, target, source)
    }
    with driver_errors("preparing a copy"):
        # Pages that were never written would all be one page of zeros, which stays in the cache.
        cl.enqueue_fill_buffer(context.queue, source, np.array([0x3F9E3779], np.uint32), 0, size).wait()
        for n in _WIDTHS:
            kernel = cl.Kernel(programs[f"copy{n}"], f"copy{n}")
            ways[f"a kernel that copies {4 * n} bytes a work-item"] = partial(
                kernel, context.queue, (size // (4 * n),), None, source, target
            )
    return {name: partial(run, enqueue) for name, enqueue in ways.items()}

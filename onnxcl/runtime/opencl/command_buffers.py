"""Launches that are recorded once and then enqueued as one, by `cl_khr_command_buffer`, which pyopencl lacks."""

import ctypes
import os
from collections.abc import Callable
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import NamedTuple
from weakref import finalize

from onnxcl.runtime.opencl.driver import cl
from onnxcl.runtime.opencl.launches import Launches, c_sizes, loader_function


class Functions(NamedTuple):
    create: Callable[..., int | None]
    add: Callable[..., int]
    close: Callable[..., int]
    enqueue: Callable[..., int]
    release: Callable[..., int]


_SIGNATURES = {
    "clCreateCommandBufferKHR": CFUNCTYPE(c_void_p, c_uint, c_void_p, c_void_p, c_void_p),
    "clCommandNDRangeKernelKHR": CFUNCTYPE(c_int, *[c_void_p] * 4, c_uint, *[c_void_p] * 3, c_uint, *[c_void_p] * 3),
    "clFinalizeCommandBufferKHR": CFUNCTYPE(c_int, c_void_p),
    "clEnqueueCommandBufferKHR": CFUNCTYPE(c_int, c_uint, c_void_p, c_void_p, c_uint, c_void_p, c_void_p),
    "clReleaseCommandBufferKHR": CFUNCTYPE(c_int, c_void_p),
}


class CommandBuffer:
    """It holds the arguments that the kernels had when it was recorded."""

    def __init__(self, functions: Functions, handle: int, launches: Launches) -> None:
        self._functions, self._handle, self._launches = functions, handle, launches
        finalize(self, _release, functions, handle, os.getpid()).atexit = False

    def enqueue(self) -> cl.Event | None:
        event = c_void_p()
        if self._functions.enqueue(0, None, self._handle, 0, None, byref(event)) or not event.value:
            return self._launches.enqueue()  # a driver may refuse a buffer that is still running
        return cl.Event.from_int_ptr(event.value, retain=False)


def record(queue: cl.CommandQueue, launches: Launches) -> CommandBuffer | None:
    """None if the driver refuses."""
    functions = _functions(queue.device.platform.int_ptr)
    if functions is None or not (handle := functions.create(1, byref(c_void_p(queue.int_ptr)), None, None)):
        return None
    recorded, earlier = CommandBuffer(functions, handle, launches), None
    for kernel, size, group, offset in launches:
        ranges, point = (offset and c_sizes(offset), c_sizes(size), c_sizes(group)), c_uint()
        waits = (0, None) if earlier is None else (1, byref(earlier))
        if functions.add(handle, None, None, kernel.int_ptr, 2, *ranges, *waits, byref(point), None):
            return None
        earlier = point
    return None if functions.close(handle) else recorded


@cache
def _functions(platform: int) -> Functions | None:
    if (find := loader_function("clGetExtensionFunctionAddressForPlatform")) is None:
        return None
    find = ctypes.cast(find, CFUNCTYPE(c_void_p, c_void_p, c_char_p))
    addresses = {name: find(platform, name.encode()) for name in _SIGNATURES}
    return Functions(*(_SIGNATURES[name](x) for name, x in addresses.items())) if all(addresses.values()) else None


def _release(functions: Functions, handle: int, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        functions.release(handle)

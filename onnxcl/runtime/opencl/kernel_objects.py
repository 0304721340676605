"""Kernel objects that are only ever bound and enqueued, and never called as Python functions.

pyopencl generates Python code for calling each kernel object. That code stays in `linecache` for good, under a name
that takes longer to choose the more of them there are: a leak with every session, and quadratic time for a large one.
"""

import struct
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from onnxcl.runtime.opencl.driver import cl, invoker

_UINT32 = struct.Struct("I").pack
_state = threading.local()  # other users of pyopencl in the process still get their code
_generate: Callable[..., Any] = invoker.generate_enqueue_and_set_args


class Argument(NamedTuple):
    """Where a kernel takes a buffer. The next argument is an offset into it, in elements."""

    kernel: cl.Kernel
    position: int
    item_bytes: int


def new_kernel(program: cl.Program, name: str) -> cl.Kernel:
    _state.is_ours = True
    try:
        return cl.Kernel(program, name)
    finally:
        _state.is_ours = False


def largest_group(kernel: cl.Kernel, device: cl.Device) -> int:
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


def private_bytes(kernel: cl.Kernel, device: cl.Device) -> int:
    """Of each work-item, in memory. That is where registers spill to."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.PRIVATE_MEM_SIZE, device))


def set_arguments(arguments: Iterable[Argument], buffer: cl.Buffer, offset: int | None) -> None:
    """`offset` is in bytes, and None where it stays as it was."""
    for kernel, position, item_bytes in arguments:
        kernel.set_arg(position, buffer)
        if offset is not None:  # `set_arg` would get here too, but by way of two C++ exceptions, which take 10 µs
            kernel._set_arg_buf(position + 1, _UINT32(offset // item_bytes))  # type: ignore[attr-defined]


def _generate_for_others(*arguments: Any, **options: Any) -> Any:
    return (None, None) if getattr(_state, "is_ours", False) else _generate(*arguments, **options)


invoker.generate_enqueue_and_set_args = _generate_for_others

"""Loading pyopencl, and reporting its errors as our own."""

import os
import platform
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias
from weakref import WeakMethod

from onnxcl.errors import DeviceError
from onnxcl.runtime.opencl.ledger import Lease, holdings
from onnxcl.targets import families


def install_advice() -> str:
    vendor = "For a GPU, install its maker's OpenCL driver."
    if sys.platform == "darwin":
        return "macOS includes OpenCL: check that Python runs natively, outside a virtual machine."
    if platform.machine().lower() in ("x86_64", "amd64"):
        shell = " (an Administrator's shell does not find it)" if sys.platform == "win32" else ""
        return f"{vendor} For the CPU, run: pip install intel-opencl-rt intel-cmplr-lib-rt{shell}"
    return f"{vendor} For the CPU, install PoCL; on Debian or Ubuntu: sudo apt install pocl-opencl-icd"


os.environ.setdefault("PYOPENCL_NO_CACHE", "1")  # its cache breaks when damaged or unwritable, and we keep our own
for _family in families():
    _family.before_loading()
try:
    import pyopencl as cl
    from pyopencl import invoker
    from pyopencl.tools import DeferredAllocator, MemoryPool
except ImportError as error:
    raise DeviceError(f"The OpenCL library cannot be loaded ({error}). {install_advice()}") from None

__all__ = ["DeferredAllocator", "MemoryPool", "cl", "driver_errors", "install_advice", "invoker"]
Buffer: TypeAlias = cl.Buffer
Event: TypeAlias = cl.Event
Kernel: TypeAlias = cl.Kernel
Queue: TypeAlias = cl.CommandQueue

_SHORTAGES: dict[int, str] = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE: "The device ran out of memory",
    cl.status_code.OUT_OF_HOST_MEMORY: "The driver ran out of memory",
    cl.status_code.OUT_OF_RESOURCES: "The device ran out of memory, or of another resource,",
}


_quiet = threading.Lock()  # catching warnings is not thread-safe


@contextmanager
def ignoring(category: type[Warning]) -> Iterator[None]:
    with _quiet, warnings.catch_warnings(action="ignore", category=category):
        yield


class OutOfMemory(DeviceError):
    """A smaller call may well succeed."""


class Counted(cl.Buffer):
    lease: Lease


class driver_errors:
    """Report the driver's failures as our own. It is a class since a generator would cost a small call too much."""

    def __init__(self, doing: str, relief: Callable[[], None] | None = None) -> None:
        """`relief` is a method to call when memory has run out."""
        self._doing, self._relief = doing, relief and WeakMethod(relief)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        shortage = "The host ran out of memory" if isinstance(error, MemoryError) else None
        if isinstance(error, cl.Error):
            shortage = _SHORTAGES.get(getattr(error, "code", 0))
        message = f"{shortage} while {self._doing} ({error}).{holdings()} Try a smaller batch."
        if (shortage or isinstance(error, OutOfMemory)) and self._relief and (relieve := self._relief()):
            relieve()
        if shortage:
            raise OutOfMemory(message) from error
        if isinstance(error, cl.Error):
            raise DeviceError(f"The OpenCL driver failed while {self._doing}: {error}") from error

"""An open device: its queues and buffers, and what the compiler is told of it."""

from __future__ import annotations

import ctypes
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast
from weakref import WeakSet

import numpy as np

from onnxcl.errors import DeviceError
from onnxcl.graph.dtypes import Data
from onnxcl.plan.target import Options, Target
from onnxcl.runtime.opencl.device import Device, check_process, lock
from onnxcl.runtime.opencl.driver import (
    Counted,
    DeferredAllocator,
    MemoryPool,
    OutOfMemory,
    cl,
    driver_errors,
    ignoring,
)
from onnxcl.runtime.opencl.ledger import Lease
from onnxcl.storage.container import ALIGNMENT, aligned_bytes
from onnxcl.targets.family import Traits
from onnxcl.targets.standard import standard_traits

if TYPE_CHECKING:
    from onnxcl.runtime.opencl.pinned_staging import PinnedStaging

_BULKY = 6 * 2**20  # bytes: a driver moves less as fast as pinned staging does


class Holder(Protocol):
    def _release(self) -> None:
        """Drop every buffer, because the device was reset."""


class Rows(NamedTuple):
    """Evenly spaced runs of bytes in a buffer."""

    buffer: cl.Buffer
    start: int
    pitch: int


@contextmanager
def _in_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Only for a while, since a program that the user starts may have another driver."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


class Context:
    """The context and the in-order queue that all work on one device shares, until the device is reset."""

    def __init__(self, device: Device) -> None:
        self.device, self.handle, self.ledger = device, device._handle, device._ledger
        self.traits = device._traits
        with driver_errors(f"opening {device.name}"), _in_environment(self.traits.compiler_variables):
            self.cl_context = cl.Context([self.handle])
            self.queue = cl.CommandQueue(self.cl_context)
        self.allocation_bytes: int = self.handle.max_mem_alloc_size
        self.driver: tuple[str, ...] = (self.handle.platform.name, self.handle.name, self.handle.driver_version)
        self.process, self._is_closed = os.getpid(), False
        self._holders, self._lock = WeakSet[Holder](), threading.RLock()
        self._posted = deque[cl.Event]()
        _living.add(self)

    def check(self) -> None:
        if self.process != os.getpid():
            check_process()
        if self._is_closed:
            raise DeviceError(
                f"{self.device.name} was reset, which ended its arrays, sessions and trainers. Make new ones."
            )

    def enrol(self, holder: Holder) -> None:
        with self._lock:
            self.check()
            self._holders.add(holder)

    def close(self) -> None:
        """Buffers are dropped rather than released, so that one which another thread is using stays valid."""
        with self._lock:
            self._is_closed, holders = True, list(self._holders)
        with lock:
            if _contexts.get(self.device) is self:
                del _contexts[self.device]
        for holder in holders:
            holder._release()

    @cached_property
    def transfers(self) -> cl.CommandQueue:
        """For copies that run beside the kernels, rather than after them."""
        return cl.CommandQueue(self.cl_context)

    @cached_property
    def shares_memory(self) -> bool:
        """Whether buffers from `wrap` are the host's memory itself. OpenCL lets a driver work on a copy instead."""
        if self.device.kind != "cpu" or self.handle.mem_base_addr_align > 8 * ALIGNMENT:
            return False
        source, target = aligned_bytes(ALIGNMENT), aligned_bytes(ALIGNMENT)
        with driver_errors(f"opening {self.device.name}"):
            buffers = self.wrap(target), self.wrap(source)
            for value in (1, 2):
                source[:], target[:] = value, 0
                cl.enqueue_copy(self.transfers, *buffers).wait()
                if np.any(target != value):
                    return False
        return True

    def upload(self, queue: cl.CommandQueue, buffer: cl.Buffer, data: Data) -> cl.Event | None:
        """Start copying a contiguous array. None if that is done already."""
        if data.nbytes >= _BULKY and self._staging is not None:
            self._staging.upload(queue, buffer, as_bytes(data))
            return None
        return cl.enqueue_copy(queue, buffer, as_bytes(data), is_blocking=False) if data.size else None

    def download(self, queue: cl.CommandQueue, data: Data, buffer: cl.Buffer) -> cl.Event | None:
        if data.nbytes >= _BULKY and self._staging is not None:
            self._staging.download(queue, as_bytes(data), buffer)
            return None
        return cl.enqueue_copy(queue, as_bytes(data), buffer, is_blocking=False) if data.size else None

    def read(self, data: Data, buffer: cl.Buffer, queue: cl.CommandQueue | None = None) -> None:
        """Fill a contiguous array, once the queue's earlier work is done. An event is slower to wait for."""
        if data.nbytes >= _BULKY:
            await_all([self.download(queue or self.queue, data, buffer)])
        elif data.size:
            cl.enqueue_copy(queue or self.queue, as_bytes(data), buffer)

    def write(self, buffer: cl.Buffer, data: Data, queue: cl.CommandQueue | None = None) -> None:
        if data.size:
            cl.enqueue_copy(queue or self.queue, buffer, as_bytes(data)).wait()

    def post(self, buffer: cl.Buffer, data: Data) -> None:
        """Write a few bytes that will not change, without waiting. Not by a fill, which may write zeros."""
        with self._lock:
            # An event keeps its bytes alive, and dropping it waits for the copy.
            while self._posted and self._posted[0].command_execution_status <= cl.command_execution_status.COMPLETE:
                self._posted.popleft()
            self._posted.append(cl.enqueue_copy(self.queue, buffer, data, is_blocking=False))

    def clear(self, buffer: cl.Buffer) -> None:
        cl.enqueue_fill_buffer(self.queue, buffer, np.zeros(1, np.uint8), 0, buffer.size)

    def copy_rows(self, target: Rows, source: Rows, count: int, length: int) -> None:
        cl.enqueue_copy(
            self.queue,
            target.buffer,
            source.buffer,
            src_origin=(source.start, 0),
            dst_origin=(target.start, 0),
            region=(length, count),
            src_pitches=(source.pitch,),
            dst_pitches=(target.pitch,),
        )

    def mark(self) -> cl.Event:
        """The end of the work that is queued so far."""
        return cl.enqueue_marker(self.queue)

    def drain(self) -> None:
        """Wait for the queued work, whatever has become of the device."""
        if self.process == os.getpid():
            with suppress(cl.Error):
                self.queue.finish()

    @cached_property
    def _staging(self) -> PinnedStaging | None:
        if self.device.kind != "gpu" or self.handle.host_unified_memory:
            return None
        from onnxcl.runtime.opencl.pinned_staging import PinnedStaging

        return PinnedStaging(self.transfers)

    def can_wrap(self, data: Data) -> bool:
        return self.shares_memory and 0 < data.nbytes <= self.allocation_bytes and not data.ctypes.data % ALIGNMENT

    def wrap(self, data: Data) -> cl.Buffer:
        """A buffer on aligned host memory. It must be kept until the work on it is done, since the driver will not."""
        self.check_size(data.nbytes)
        access = cl.mem_flags.READ_WRITE if data.flags.writeable else cl.mem_flags.READ_ONLY
        return self._buffer(access | cl.mem_flags.USE_HOST_PTR, data.nbytes, as_bytes(data))

    def around(self, data: Data, is_loose: bool) -> tuple[cl.Buffer, int] | None:
        """A buffer through which kernels can read an array where it lies, and the array's offset in bytes.

        NumPy aligns to 16 bytes, and a driver wants more. So the buffer starts a little earlier, in the same page.
        """
        address = data.ctypes.data
        offset = address % ALIGNMENT
        size = offset + data.nbytes
        if not data.flags.c_contiguous or offset % (16 if is_loose else ALIGNMENT) or size > self.allocation_bytes:
            return None
        memory = (ctypes.c_ubyte * size).from_address(address - offset)
        memory.owner = data  # type: ignore[attr-defined]
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        return self._buffer(flags, size, np.frombuffer(memoryview(memory), np.uint8)), offset

    def allocate(self, size: int, contents: Data | None = None, pool: MemoryPool | None = None) -> cl.Buffer:
        """A buffer of `size` bytes. OpenCL has no empty ones. One from a pool is counted by the array that gets it."""
        self.check_size(size)
        if pool is not None and size <= self.allocation_bytes // 2:  # a pool rounds sizes up
            with driver_errors(f"allocating {size:,} bytes"):
                return cast(cl.Buffer, pool.allocate(max(size, 1)))
        if contents is None or not size:
            return self._buffer(cl.mem_flags.READ_WRITE, max(size, 1), None)
        return self._buffer(cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, contents.nbytes, as_bytes(contents))

    def allocate_all(self, sizes: list[int]) -> list[cl.Buffer]:
        """Buffers that are needed together. A CPU's driver grants too many, and the process is then killed.

        A CPU's lie in NumPy's memory, which has huge pages. So they must be kept until the work on them is done.
        """
        if sum(sizes) > self.device.memory:
            raise OutOfMemory(
                f"The model's intermediate tensors need {sum(sizes):,} bytes of memory, but {self.device.name} has "
                f"{self.device.memory:,}. Try a smaller batch."
            )
        if not self.shares_memory:
            return [self.allocate(size) for size in sizes]
        for size in sizes:
            self.check_size(size)
        with driver_errors(f"allocating {sum(sizes):,} bytes"):
            return [self.wrap(aligned_bytes(max(size, 1))) for size in sizes]

    def check_size(self, size: int) -> None:
        self.check()
        if size > self.allocation_bytes:
            raise OutOfMemory(
                f"A tensor needs {size:,} bytes of memory, but {self.device.name} allows {self.allocation_bytes:,} "
                "in one piece. Try a smaller batch."
            )

    def _buffer(self, flags: int, size: int, host: Data | None) -> cl.Buffer:
        with driver_errors(f"allocating {size:,} bytes"):
            buffer = Counted(self.cl_context, flags, size, host)
        buffer.lease = Lease(self.ledger, size)
        return buffer

    def new_pool(self) -> MemoryPool:
        """The queue is in order, so a buffer can be handed out again while earlier work on it is still waiting.

        pyopencl's other allocator migrates each new buffer, which can crash a driver while another thread waits.
        """
        with ignoring(UserWarning):  # that an allocation may fail only at its first use, which any may
            return MemoryPool(DeferredAllocator(self.cl_context))

    def target(self, options: Options) -> Target:
        if os.environ.get("ONNXCL_PORTABLE") == "1":
            options = replace(options, portable=True)
        return self.traits_for(options).target.with_options(options)

    def traits_for(self, options: Options) -> Traits:
        return standard_traits(self.device._description) if options.portable else self.traits


def _abandon_posted() -> None:
    """In a forked child, the parent's copies never end. Dropping their events, even as Python exits, would hang."""
    for context in _living:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(context._posted))


_contexts: dict[Device, Context] = {}
_living = WeakSet[Context]()  # also those that were reset
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_posted)


def open_context(device: Device) -> Context:
    check_process()
    with lock:
        if device._close is None:
            _contexts[device] = Context(device)
            device._close = _contexts[device].close
        return _contexts[device]


def await_all(transfers: Iterable[cl.Event | None]) -> None:
    for transfer in filter(None, transfers):
        transfer.wait()


def as_bytes(array: Data) -> Data:
    """A contiguous array's memory. Some element types cannot be handed to a driver as they are."""
    return array.reshape(-1).view("u1")
